// The emulated GPU. It interprets PTX a warp at a time, with the 32 lanes in lockstep.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace emulator {

constexpr int kLanes = 32;
constexpr uint8_t kPoison = 0xCD;  // Fills memory that nothing has written yet.
constexpr uint32_t kTf32Bits = 0xFFFFE000;

using Mask = uint32_t;  // One bit a lane.
constexpr Mask kAllLanes = ~0u;

// One register in every lane. Bits above the width of a value are junk: each read narrows by its own type.
struct alignas(64) Register : std::array<uint64_t, kLanes> {};

// Something that a real GPU would refuse, or get wrong in silence.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Visit>
void ForLanes(Mask mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// ---- Programs (parser.cc) ----

struct Type {
  char kind;  // s, u, b, f, or p for predicates.
  int bits;

  // Sign- or zero-extends the low `bits` of a register.
  uint64_t Widen(uint64_t value) const {
    uint64_t sign = kind == 's' ? 1ull << (bits - 1) : 0;
    return ((value & ~0ull >> (64 - bits)) ^ sign) - sign;
  }
};

// One parsed instruction, such as `ld.global.v2.u32 {%r1, %r2}, [%rd3+8]`.
struct Statement {
  struct Operand {
    std::vector<int> registers;  // Several for `{a, b}` and `a|b`. Literals live in constant registers.
    int64_t offset = 0;          // For `[a+offset]`.
  };
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;

  bool Has(const char* modifier) const { return std::count(modifiers.begin(), modifiers.end(), modifier); }
  // The register of an operand. Missing operands read as register 0, which holds zero.
  int operator[](size_t index) const { return index < operands.size() ? operands[index].registers[0] : 0; }
};

struct Warp;
using Action = std::function<void(Warp&, Mask)>;

struct Instruction {
  enum class Flow { kNext, kCollective, kBranch, kBarrier, kExit };
  Flow flow = Flow::kNext;
  Action action;
  int guard = -1;  // The predicate register of `@p` or `@!p`.
  bool guard_value = true;
  int target = 0;
  std::string text;
};

// Registers 1 to 13. Register 0 is zero.
enum Special { kThread = 1, kBlockSize = 4, kBlock = 7, kGridSize = 10, kLane = 13, kFirstRegister };

// Dynamic shared memory starts at address 0, and the static variables here.
constexpr uint32_t kStaticShared = 256 << 10;

struct Kernel {
  struct Span {
    uint32_t start, bytes;
  };
  std::string name;
  std::vector<Instruction> code;
  std::vector<Span> parameters, shared;
  std::vector<std::pair<int, uint64_t>> constants;
  int registers = kFirstRegister;
  int device = 0;
  uint32_t local_bytes = 0;
  uint32_t max_threads = 1024;
  uint32_t max_dynamic_shared = 48 << 10;
};

std::map<std::string, Kernel> ParsePtx(const std::string& ptx);

// Each returns an empty action for an instruction that is not its own.
Action DecodeArithmetic(const Statement& statement);  // arithmetic.cc
Action DecodeMemory(const Statement& statement);      // memory.cc
Action DecodeCollective(const Statement& statement);  // collectives.cc

// ---- Memory (memory.cc) ----

// Device addresses are not valid on the host, so code that confuses the two crashes here too.
uint64_t DeviceAllocate(size_t bytes);
void DeviceFree(uint64_t address);
bool IsDeviceAddress(uint64_t address);
uint8_t* DeviceBytes(uint64_t address, size_t bytes);  // Faults outside an allocation.

struct Counters {
  struct Traffic {
    uint64_t sectors = 0;  // 32-byte sectors touched, summed over warp instructions.
    uint64_t bytes = 0;    // Distinct bytes asked for, likewise.
  };
  Traffic loads, stores;
  uint64_t instructions = 0;
  uint64_t shared_accesses = 0;
  uint64_t bank_conflicts = 0;  // Passes through shared memory beyond the fewest possible.
};

// A block's shared memory. Finds overruns, and words that pass between warps with no barrier in between.
class SharedMemory {
 public:
  SharedMemory(const Kernel& kernel, uint32_t dynamic_bytes);
  void StartBlock();
  void PassBarrier() { ++epoch_; }
  uint8_t* Access(uint32_t address, int bytes, int warp, bool write);

 private:
  struct Word {
    uint32_t written = 0, read = 0;  // Epochs.
    int8_t writer = 0, reader = 0;   // Warps; the reader is -1 if there were several.
    bool allocated = false;
  };
  std::vector<Kernel::Span> spans_;
  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  uint32_t epoch_ = 0;
};

// ---- Execution (scheduler.cc) ----

struct Launch {
  const Kernel* kernel;
  std::array<uint32_t, 3> grid, block;
  uint32_t dynamic_shared;
  std::vector<uint8_t> parameters;
};

struct Warp {
  // Lanes that stand at the same instruction.
  struct Path {
    int position;
    Mask lanes;
  };
  // A cp.async in flight. It lands at the wait that covers it, which is as late as the hardware may be.
  struct Copy {
    uint32_t destination;
    const uint8_t* source;
    int bytes, source_bytes, group;
  };
  int index;
  Register* registers;
  Launch* launch;
  SharedMemory* shared;
  Counters* counters;  // Null unless counting.
  std::vector<uint8_t> local;
  std::vector<Path> running, at_barrier;
  std::vector<Copy> copies;
  int copy_group = 0;

  Register& operator[](int index) { return registers[index]; }
};

void Run(Launch launch, Counters* counters);

}  // namespace emulator
