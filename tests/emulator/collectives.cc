// Instructions in which the lanes of a warp exchange registers.
#include <bit>

#include "machine.h"

namespace emulator {
namespace {

Action DecodeShuffle(const Statement& s) {
  const char mode = s.Has("up") ? 'u' : s.Has("down") ? 'd' : s.Has("bfly") ? 'x' : 'i';
  return [=, results = s.operands[0].registers](Warp& warp, Mask mask) {
    const Register values = warp[s[1]];
    ForLanes(mask, [&](int lane) {
      const int step = warp[s[2]][lane] & 31, control = warp[s[3]][lane];
      const int segment = control >> 8 & 31, first = lane & segment,
                bound = first | (control & 31 & ~segment);
      const int source = mode == 'u'   ? lane - step
                         : mode == 'd' ? lane + step
                         : mode == 'x' ? lane ^ step
                                       : first | (step & ~segment);
      const bool in_range = mode == 'u' ? source >= bound : source <= bound;
      if (in_range && !(mask >> source & 1)) throw Fault("shuffling from a lane that takes no part");
      warp[results[0]][lane] = values[in_range ? source : lane];
      if (results.size() > 1) warp[results[1]][lane] = in_range;
    });
  };
}

// D = A B + C, with the fragment layouts of the PTX manual. A register of A or B holds a word of a matrix of 8
// rows by 4 words. A's come row by row within each step along the sum: m8n8k16 has one, and the others four.
Action DecodeMma(const Statement& s) {
  const bool is_float = s.Has("m16n8k8") && s.Has("tf32");
  const bool is_bytes = (s.Has("m16n8k32") || s.Has("m8n8k16")) && s.types.size() == 4 && s.types[1].bits == 8;
  if (!(is_float || is_bytes) || s.Has("satfinite")) return {};
  return [s, is_float](Warp& warp, Mask mask) {
    if (mask != kAllLanes) throw Fault("not every lane of the warp arrived");
    auto fragment = [&](int operand, int i) -> Register& { return warp[s.operands[operand].registers[i]]; };
    const int steps = s.operands[2].registers.size(), halves = s.operands[0].registers.size() / 2;
    auto multiply = [&]<class Sum, class Element, int kPerWord>(auto element) {
      Element a[16][8 * kPerWord] = {}, b[8][8 * kPerWord] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < steps * kPerWord; ++i) {
          const int step = i / kPerWord, part = i % kPerWord, k = (step * 4 + lane % 4) * kPerWord + part;
          b[lane / 4][k] = element(2, fragment(2, step)[lane], part);
          for (int half = 0; half < halves; ++half)
            a[half * 8 + lane / 4][k] = element(1, fragment(1, step * halves + half)[lane], part);
        }
      }
      Register sums[4];
      for (int i = 0; i < 2 * halves; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) {
          Sum sum = 0;
          for (int k = 0; k < 8 * kPerWord; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
          sums[i][lane] = std::bit_cast<uint32_t>(std::bit_cast<Sum>(uint32_t(fragment(3, i)[lane])) + sum);
        }
      }
      for (int i = 0; i < 2 * halves; ++i) fragment(0, i) = sums[i];
    };
    if (is_float)
      return multiply.template operator()<float, float, 1>(
          [](int, uint32_t word, int) { return std::bit_cast<float>(word & kTf32Bits); });
    multiply.template operator()<uint32_t, int16_t, 4>(
        [&](int operand, uint64_t word, int part) { return s.types[operand].Widen(word >> 8 * part); });
  };
}

}  // namespace

Action DecodeCollective(const Statement& s) {
  if (s.opcode == "shfl") return DecodeShuffle(s);
  if (s.opcode == "mma") return DecodeMma(s);
  if (s.opcode == "ldmatrix") return DecodeMemory(s);
  if (s.opcode == "bar" && s.Has("warp")) return [](Warp&, Mask) {};
  if (s.opcode == "activemask") {
    return [result = s[0]](Warp& warp, Mask mask) { ForLanes(mask, [&](int i) { warp[result][i] = mask; }); };
  }
  return {};
}

}  // namespace emulator
