// Device memory and the instructions that touch it. Every access is checked for bounds and alignment.
#include <bit>
#include <cstdlib>

#include "machine.h"

namespace emulator {
namespace {

// A generic address says by its high bits which space it is in.
constexpr uint64_t kGlobalTag = 1ull << 55, kSharedTag = 1ull << 56, kLocalTag = 1ull << 57;
constexpr int kBanks = 32, kSectorBytes = 32;

// Never destroyed: TVM frees device memory while the process exits.
auto& allocations = *new std::map<uint64_t, size_t>;
std::pair<uint64_t, size_t> last_used;

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };

Space SpaceOf(const Statement& s) {
  if (s.Has("global") || s.Has("const")) return Space::kGlobal;
  if (s.Has("shared")) return Space::kShared;
  if (s.Has("local")) return Space::kLocal;
  return s.Has("param") ? Space::kParameter : Space::kGeneric;
}

// The hardware serves 128 bytes a pass: a whole warp of 4-byte accesses, or a quarter of 16-byte ones.
void CountBankConflicts(Counters& counters, const Register& addresses, int bytes, Mask mask) {
  const int lanes_per_pass = kLanes * 4 / std::max(bytes, 4);
  for (int first = 0; first < kLanes; first += lanes_per_pass) {
    std::vector<uint32_t> words;
    ForLanes(mask & kAllLanes >> (kLanes - lanes_per_pass) << first, [&](int lane) {
      uint32_t word = uint32_t(addresses[lane]) / 4;
      if (!std::count(words.begin(), words.end(), word)) words.push_back(word);
    });
    if (words.empty()) continue;
    std::array<int, kBanks> demand{};
    for (uint32_t word : words) ++demand[word % kBanks];
    counters.bank_conflicts += *std::max_element(demand.begin(), demand.end()) - 1;
  }
  ++counters.shared_accesses;
}

void CountSectors(Counters::Traffic& traffic, const Register& addresses, int bytes, Mask mask) {
  std::vector<uint64_t> sorted;
  ForLanes(mask, [&](int lane) { sorted.push_back(addresses[lane]); });
  std::sort(sorted.begin(), sorted.end());
  for (size_t i = 0; i < sorted.size(); ++i) {
    traffic.bytes += i == 0 || sorted[i] != sorted[i - 1] ? bytes : 0;
    traffic.sectors += i == 0 || sorted[i] / kSectorBytes != sorted[i - 1] / kSectorBytes;
  }
}

// One address operand of an instruction.
struct Access {
  Access(Space space, const Statement::Operand& operand, int bytes, bool write)
      : space(space), base(operand.registers[0]), offset(operand.offset), bytes(bytes), write(write) {}

  // Where each lane's bytes are on the host.
  std::array<uint8_t*, kLanes> Locate(Warp& warp, Mask mask) const {
    Register addresses;
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = warp[base][lane] + offset;
    Space actual = space;
    if (space == Space::kGeneric && mask) {
      uint64_t first = addresses[std::countr_zero(mask)];
      actual = first & kSharedTag ? Space::kShared : first & kLocalTag ? Space::kLocal : Space::kGlobal;
    }
    std::array<uint8_t*, kLanes> places;
    ForLanes(mask, [&](int lane) { places[lane] = Locate(warp, actual, lane, addresses[lane]); });
    if (Counters* counters = warp.counters) {
      if (actual == Space::kShared) CountBankConflicts(*counters, addresses, bytes, mask);
      if (actual == Space::kGlobal)
        CountSectors(write ? counters->stores : counters->loads, addresses, bytes, mask);
    }
    return places;
  }

  uint8_t* Locate(Warp& warp, Space actual, int lane, uint64_t address) const {
    if (address & (bytes - 1)) throw Fault("misaligned address");
    if (actual == Space::kGlobal) return DeviceBytes(address, bytes);
    if (actual == Space::kShared) return warp.shared->Access(address, bytes, warp.index, write);
    if (actual == Space::kParameter) return &warp.launch->parameters.at(address);
    const size_t per_lane = warp.launch->kernel->local_bytes;
    if (size_t(uint32_t(address)) + bytes > per_lane) throw Fault("local memory is accessed out of bounds");
    return &warp.local[lane * per_lane + uint32_t(address)];
  }

  Space space;
  int base;
  int64_t offset;
  int bytes;
  bool write;
};

// Calls `make` with a value of the unsigned type that has this many bits.
template <class Make>
Action ByWidth(int bits, Make make) {
  return bits == 8 ? make(uint8_t()) : bits == 16 ? make(uint16_t()) : bits == 32 ? make(0u) : make(0ul);
}

Action DecodeLoad(const Statement& s) {
  const Type type = s.types[0];
  const std::vector<int> results = s.operands[0].registers;
  const Access access(SpaceOf(s), s.operands[1], type.bits / 8 * results.size(), false);
  return ByWidth(type.bits, [=]<class Element>(Element) -> Action {
    return [=](Warp& warp, Mask mask) {
      auto places = access.Locate(warp, mask);
      for (size_t i = 0; i < results.size(); ++i) {
        Register& result = warp[results[i]];
        ForLanes(mask,
                 [&](int lane) { result[lane] = type.Widen(reinterpret_cast<Element*>(places[lane])[i]); });
      }
    };
  });
}

Action DecodeStore(const Statement& s) {
  const std::vector<int> values = s.operands[1].registers;
  const Access access(SpaceOf(s), s.operands[0], s.types[0].bits / 8 * values.size(), true);
  return ByWidth(s.types[0].bits, [=]<class Element>(Element) -> Action {
    return [=](Warp& warp, Mask mask) {
      auto places = access.Locate(warp, mask);
      for (size_t i = 0; i < values.size(); ++i) {
        ForLanes(mask,
                 [&](int lane) { reinterpret_cast<Element*>(places[lane])[i] = warp[values[i]][lane]; });
      }
    };
  });
}

// Lanes and blocks run one at a time, so a plain update is atomic.
Action DecodeAtomic(const Statement& s) {
  if (s.opcode != "atom" || s.types[0].bits != 32 || !(s.Has("max") || s.Has("min"))) return {};
  const Access access(SpaceOf(s), s.operands[1], 4, true);
  return [=, type = s.types[0], is_max = s.Has("max")](Warp& warp, Mask mask) {
    auto places = access.Locate(warp, mask);
    ForLanes(mask, [&](int lane) {
      uint32_t& word = *reinterpret_cast<uint32_t*>(places[lane]);
      const int64_t before = type.Widen(word), offered = type.Widen(warp[s[2]][lane]);
      word = is_max ? std::max(before, offered) : std::min(before, offered);
      warp[s[0]][lane] = before;
    });
  };
}

Action DecodeAddressConversion(const Statement& s) {
  const Space space = SpaceOf(s);
  const uint64_t tag = space == Space::kShared ? kSharedTag : space == Space::kLocal ? kLocalTag : 0;
  return [tag, result = s[0], address = s[1]](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) { warp[result][lane] = warp[address][lane] ^ tag; });
  };
}

// Each of eight lanes names a row of an 8x8 matrix of 16-bit values; four lanes then share each row.
Action DecodeLoadMatrix(const Statement& s) {
  if (s.Has("trans") || !s.Has("m8n8")) return {};
  const std::vector<int> results = s.operands[0].registers;
  const Access access(SpaceOf(s), s.operands[1], 16, false);
  return [=](Warp& warp, Mask mask) {
    if (mask != kAllLanes) throw Fault("not every lane of the warp arrived");
    auto rows = access.Locate(warp, kAllLanes >> (kLanes - 8 * results.size()));
    for (size_t i = 0; i < results.size(); ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        warp[results[i]][lane] = reinterpret_cast<uint32_t*>(rows[8 * i + lane / 4])[lane % 4];
      }
    }
  };
}

void StartCopies(const Statement& s, Warp& warp, Mask mask) {
  const int bytes = warp[s[2]][0];
  const Register& source_bytes = warp[s.operands.size() > 3 ? s[3] : s[2]];
  Mask reading = 0;
  ForLanes(mask, [&](int lane) { reading |= Mask(uint32_t(source_bytes[lane]) != 0) << lane; });
  auto sources = Access(Space::kGlobal, s.operands[1], bytes, false).Locate(warp, reading);
  auto destinations = Access(Space::kShared, s.operands[0], bytes, true).Locate(warp, mask);
  ForLanes(mask, [&](int lane) {
    std::memset(destinations[lane], kPoison, bytes);
    uint32_t destination = warp[s[0]][lane] + s.operands[0].offset;
    warp.copies.push_back({destination, sources[lane], bytes, int(source_bytes[lane]), warp.copy_group});
  });
}

void LandCopies(Warp& warp, int before_group) {
  std::erase_if(warp.copies, [&](const Warp::Copy& copy) {
    if (copy.group >= before_group) return false;
    uint8_t* destination = warp.shared->Access(copy.destination, copy.bytes, warp.index, true);
    std::fill(std::copy_n(copy.source, copy.source_bytes, destination), destination + copy.bytes, 0);
    return true;
  });
}

Action DecodeAsyncCopy(const Statement& s) {
  if (s.Has("commit_group")) return [](Warp& warp, Mask) { ++warp.copy_group; };
  if (s.Has("wait_all")) return [](Warp& warp, Mask) { LandCopies(warp, ++warp.copy_group); };
  if (s.Has("wait_group")) {
    return [pending = s[0]](Warp& warp, Mask) { LandCopies(warp, warp.copy_group - warp[pending][0]); };
  }
  if (s.Has("ca") || s.Has("cg")) return [s](Warp& warp, Mask mask) { StartCopies(s, warp, mask); };
  return {};
}

}  // namespace

Action DecodeMemory(const Statement& s) {
  if (s.opcode == "ld") return DecodeLoad(s);
  if (s.opcode == "st") return DecodeStore(s);
  if (s.opcode == "cvta") return DecodeAddressConversion(s);
  if (s.opcode == "ldmatrix") return DecodeLoadMatrix(s);
  if (s.opcode == "cp") return DecodeAsyncCopy(s);
  return DecodeAtomic(s);
}

uint64_t DeviceAllocate(size_t bytes) {
  void* memory = std::aligned_alloc(256, bytes / 256 * 256 + 512);  // Never adjacent to the next one.
  if (!memory) throw Fault("out of memory");
  std::memset(memory, kPoison, bytes);
  return allocations.emplace(reinterpret_cast<uint64_t>(memory) | kGlobalTag, bytes).first->first;
}

void DeviceFree(uint64_t address) {
  if (!allocations.erase(address)) throw Fault("freeing memory that is not allocated");
  last_used = {};
  std::free(reinterpret_cast<void*>(address ^ kGlobalTag));
}

bool IsDeviceAddress(uint64_t address) { return address & kGlobalTag; }

uint8_t* DeviceBytes(uint64_t address, size_t bytes) {
  auto inside = [&] {
    return address >= last_used.first && address + bytes <= last_used.first + last_used.second;
  };
  if (!inside()) {
    if (auto after = allocations.upper_bound(address); after != allocations.begin()) last_used = *--after;
    if (!inside()) throw Fault("global memory is accessed out of bounds");
  }
  return reinterpret_cast<uint8_t*>(address ^ kGlobalTag);
}

SharedMemory::SharedMemory(const Kernel& kernel, uint32_t dynamic_bytes) : spans_(kernel.shared) {
  spans_.insert(spans_.begin(), {0, dynamic_bytes});
  bytes_.resize(spans_.back().start + spans_.back().bytes);
  words_.resize(bytes_.size() / 4 + 1);
  for (auto [start, bytes] : spans_) {
    for (uint32_t word = start / 4; word * 4 < start + bytes; ++word) words_[word].allocated = true;
  }
}

void SharedMemory::StartBlock() {
  for (auto [start, bytes] : spans_) std::fill_n(bytes_.begin() + start, bytes, kPoison);
  ++epoch_;
}

uint8_t* SharedMemory::Access(uint32_t address, int bytes, int warp, bool write) {
  const size_t end = size_t(address) + bytes;
  if (end > bytes_.size() || !words_[address / 4].allocated || !words_[(end - 1) / 4].allocated) {
    throw Fault("shared memory is accessed out of bounds");
  }
  // Warps may own different bytes of one word, so only whole words are watched.
  for (int i = 0; i < bytes / 4; ++i) {
    Word& word = words_[address / 4 + i];
    if (write ? word.read == epoch_ && word.reader != warp : word.written == epoch_ && word.writer != warp) {
      throw Fault("race: one warp writes shared memory that another reads, with no barrier in between");
    }
    if (write) {
      word.written = epoch_;
      word.writer = warp;
    } else {
      word.reader = word.read == epoch_ && word.reader != warp ? -1 : warp;
      word.read = epoch_;
    }
  }
  return &bytes_[address];
}

}  // namespace emulator
