// Instructions that compute within one lane. The approximate ones (ex2, rcp and so on) are computed exactly.
#include <bit>
#include <cfenv>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

using u64 = uint64_t;
using i64 = int64_t;

// Operand 0 = compute(operands 1 to 4), on raw register contents.
template <class Compute>
Action Lanewise(const Statement& s, Compute compute) {
  return [compute, d = s[0], a = s[1], b = s[2], c = s[3], e = s[4]](Warp& warp, Mask mask) {
    const Compute f = compute;
    const Register &x = warp[a], &y = warp[b], &z = warp[c], &w = warp[e];
    Register& result = warp[d];
    if (mask != kAllLanes) return ForLanes(mask, [&](int i) { result[i] = f(x[i], y[i], z[i], w[i]); });
#pragma GCC ivdep
    for (int i = 0; i < kLanes; ++i) result[i] = f(x[i], y[i], z[i], w[i]);
  };
}

// A lambda over up to four operands, named a, b, c and d.
#define OF(expression) [=](auto a, auto b, auto c, auto d) { return expression; }

// The first two operands arrive extended to 64 bits, which gives every width and sign one implementation.
template <class Compute>
Action Integer(const Statement& s, Compute f) {
  Type type = s.types[0];
  return Lanewise(s, OF(u64(f(type.Widen(a), type.Widen(b), c, d))));
}

template <class Real>
Real ToReal(u64 bits) {
  if constexpr (sizeof(Real) == 4)
    return std::bit_cast<float>(uint32_t(bits));
  else
    return std::bit_cast<double>(bits);
}
u64 ToBits(float value) { return std::bit_cast<uint32_t>(value); }
u64 ToBits(double value) { return std::bit_cast<u64>(value); }
float FromHalf(u64 bits) { return std::bit_cast<_Float16>(uint16_t(bits)); }
u64 ToHalf(double value) { return std::bit_cast<uint16_t>(_Float16(value)); }

double ReadReal(Type type, u64 bits) {
  return type.bits == 32 ? ToReal<float>(bits) : type.bits == 64 ? ToReal<double>(bits) : FromHalf(bits);
}
u64 WriteReal(Type type, double value) {
  return type.bits == 32 ? ToBits(float(value)) : type.bits == 64 ? ToBits(value) : ToHalf(value);
}

// Applies the .rz, .rm, .rp and .sat modifiers around an instruction with a float result.
Action Rounded(const Statement& s, Action action) {
  int mode = s.Has("rz") ? FE_TOWARDZERO : s.Has("rm") ? FE_DOWNWARD : s.Has("rp") ? FE_UPWARD : FE_TONEAREST;
  bool saturate = s.Has("sat");
  if (mode == FE_TONEAREST && !saturate) return action;
  return [=, type = s.types[0], d = s[0]](Warp& warp, Mask mask) {
    std::fesetround(mode);
    action(warp, mask);
    std::fesetround(FE_TONEAREST);
    ForLanes(saturate ? mask : 0, [&](int i) {
      warp[d][i] = WriteReal(type, std::fmin(std::fmax(ReadReal(type, warp[d][i]), 0), 1));
    });
  };
}

template <class Compute>
Action Float(const Statement& s, Compute f) {
  int bits = s.types[0].bits;
  if (bits == 16) return Rounded(s, Lanewise(s, OF(ToHalf(f(FromHalf(a), FromHalf(b), FromHalf(c), 0)))));
  auto as = [&]<class Real>(Real) {
    return Lanewise(s, OF(ToBits(Real(f(ToReal<Real>(a), ToReal<Real>(b), ToReal<Real>(c), 0)))));
  };
  return Rounded(s, bits == 32 ? as(0.0f) : as(0.0));
}

Action DecodeFloat(const Statement& s) {
  const std::string& op = s.opcode;
  if (op == "add") return Float(s, OF(a + b));
  if (op == "sub") return Float(s, OF(a - b));
  if (op == "mul") return Float(s, OF(a * b));
  if (op == "div") return Float(s, OF(a / b));
  if (op == "fma" || op == "mad") return Float(s, OF(std::fma(a, b, c)));
  if (op == "neg") return Float(s, OF(-a));
  if (op == "abs") return Float(s, OF(std::fabs(a)));
  if (op == "min") return Float(s, OF(a < b || b != b ? a : b));
  if (op == "max") return Float(s, OF(a > b || b != b ? a : b));
  if (op == "copysign") return Float(s, OF(std::copysign(b, a)));
  if (op == "rcp") return Float(s, OF(1 / a));
  if (op == "sqrt") return Float(s, OF(std::sqrt(a)));
  if (op == "rsqrt") return Float(s, OF(1 / std::sqrt(a)));
  if (op == "ex2") return Float(s, OF(std::exp2(a)));
  if (op == "lg2") return Float(s, OF(std::log2(a)));
  if (op == "sin") return Float(s, OF(std::sin(a)));
  if (op == "cos") return Float(s, OF(std::cos(a)));
  if (op == "tanh") return Float(s, OF(std::tanh(a)));
  return {};
}

__int128 Exact(Type type, u64 value) { return type.kind == 's' ? __int128(i64(value)) : __int128(value); }

u64 Permute(u64 low, u64 high, u64 selector) {
  u64 bytes = uint32_t(low) | high << 32, result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    u64 byte = bytes >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

u64 LookUpBits(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

u64 LowBits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

// dp4a multiplies four pairs of bytes; dp2a two 16-bit halves by the low or the high two bytes.
template <class A, class B>
u64 Dot(uint32_t a, uint32_t b, uint32_t sum) {
  sum += A(a) * B(b) + A(a >> 8 * sizeof(A)) * B(b >> 8);
  return sizeof(A) == 2 ? sum : sum + A(a >> 16) * B(b >> 16) + A(a >> 24) * B(b >> 24);
}

Action DecodeDot(const Statement& s) {
  const int skipped = s.Has("hi") ? 16 : 0;
  auto with = [&]<class A, class B>(A, B) { return Lanewise(s, OF((Dot<A, B>(a, b >> skipped, c)))); };
  auto with_first = [&](auto first) {
    return s.types[1].kind == 's' ? with(first, int8_t()) : with(first, uint8_t());
  };
  const bool is_signed = s.types[0].kind == 's';
  if (s.opcode == "dp2a") return is_signed ? with_first(int16_t()) : with_first(uint16_t());
  return is_signed ? with_first(int8_t()) : with_first(uint8_t());
}

Action DecodeInteger(const Statement& s) {
  const std::string& op = s.opcode;
  const Type type = s.types[0];
  const bool is_signed = type.kind == 's';
  const u64 order = is_signed ? 1ull << 63 : 0;  // XOR with this turns signed order into unsigned order.
  if (s.Has("cc") || s.Has("sat") || s.Has("relu")) return {};
  if (op == "add") return Integer(s, OF(a + b));
  if (op == "sub") return Integer(s, OF(a - b));
  if (op == "mul" || op == "mad") {  // For mul, c is register 0.
    if (!s.Has("hi")) return Integer(s, OF(a * b + c));
    return Integer(s, OF(u64((unsigned __int128)Exact(type, a) * Exact(type, b) >> type.bits) + c));
  }
  if (op == "div") return Integer(s, OF(b ? Exact(type, a) / Exact(type, b) : -1));
  if (op == "rem") return Integer(s, OF(b ? Exact(type, a) % Exact(type, b) : -1));
  if (op == "neg") return Integer(s, OF(-a));
  if (op == "abs") return Integer(s, OF(i64(a) < 0 ? -a : a));
  if (op == "min") return Integer(s, OF((a ^ order) < (b ^ order) ? a : b));
  if (op == "max") return Integer(s, OF((a ^ order) > (b ^ order) ? a : b));
  if (op == "and") return Integer(s, OF(a & b));
  if (op == "or") return Integer(s, OF(a | b));
  if (op == "xor") return Integer(s, OF(a ^ b));
  if (op == "not") return Integer(s, OF(~a));
  if (op == "popc") return Integer(s, OF(std::popcount(a)));
  if (op == "clz") return Integer(s, OF(std::countl_zero(a) - 64 + type.bits));
  if (op == "shl") return Lanewise(s, OF(uint32_t(b) < 64 ? a << uint32_t(b) : 0));
  if (op == "shr" && is_signed) return Lanewise(s, OF(u64(i64(type.Widen(a)) >> std::min(uint32_t(b), 63u))));
  if (op == "shr") return Lanewise(s, OF(uint32_t(b) < 64 ? type.Widen(a) >> uint32_t(b) : 0));
  if (op == "shf") {
    auto amount = [wrap = s.Has("wrap")](uint32_t n) { return wrap ? n % 32 : std::min(n, 32u); };
    if (s.Has("l")) return Integer(s, OF((b << 32 | a) << amount(c) >> 32));
    return Integer(s, OF((b << 32 | a) >> amount(c)));
  }
  if (op == "bfe") return Integer(s, OF((c & 0xFF ? Type{type.kind, int(c & 0xFF)}.Widen(i64(a) >> b) : 0)));
  if (op == "bfi") return Integer(s, OF(b ^ (b ^ a << (c & 63)) & LowBits(d & 0xFF) << (c & 63)));
  if (op == "prmt" && s.modifiers.size() == 1) return Integer(s, OF(Permute(a, b, c)));
  if (op == "lop3") return Integer(s, OF(LookUpBits(a, b, c, d)));
  if (op == "dp4a" || op == "dp2a") return DecodeDot(s);
  return {};
}

Action DecodeComparison(const Statement& s) {
  enum : u64 { kLess = 1, kEqual = 2, kMore = 4, kUnordered = 8 };
  static const std::map<std::string, u64> kOutcomes = {
      {"eq", kEqual}, {"ne", kLess | kMore},  {"lt", kLess},      {"le", kLess | kEqual},
      {"gt", kMore},  {"ge", kMore | kEqual}, {"lo", kLess},      {"ls", kLess | kEqual},
      {"hi", kMore},  {"hs", kMore | kEqual}, {"na", kUnordered}, {"nu", kLess | kEqual | kMore}};
  if (s.operands.size() != 3 || s.operands[0].registers.size() != 1) return {};
  const std::string& name = s.modifiers[0];
  const u64 accepted = kOutcomes.at(name.substr(0, 2)) | (name.back() == 'u' ? kUnordered : 0);
  auto holds = [=](auto a, auto b) -> u64 {
    return (accepted & (a < b ? kLess : a == b ? kEqual : a > b ? kMore : kUnordered)) != 0;
  };
  const Type type = s.types[0];
  if (type.kind == 'f') return Lanewise(s, OF(holds(ReadReal(type, a), ReadReal(type, b))));
  const u64 order = type.kind == 's' ? 1ull << 63 : 0;
  return Integer(s, OF(holds(a ^ order, b ^ order)));
}

Action DecodeConversion(const Statement& s) {
  if (s.Has("tf32") && s.Has("rna"))
    return Lanewise(s, OF(u64(std::isfinite(ToReal<float>(a)) ? (a + 0x1000) & kTf32Bits : a)));
  if (s.Has("pack") && s.types[0].bits == 8) {  // The first operand goes above the second, and the third above both.
    const int least = s.types[0].kind == 's' ? -128 : 0;
    auto byte = [=](int32_t value) { return u64(uint8_t(std::clamp(value, least, least + 255))); };
    return Lanewise(s, OF(c << 16 | byte(a) << 8 | byte(b)));
  }
  if (s.types.size() != 2 || s.Has("pack") || s.Has("relu")) return {};
  const Type to = s.types[0], from = s.types[1];
  const __int128 most = LowBits(to.bits - (to.kind == 's')), least = to.kind == 's' ? -most - 1 : 0;
  if (from.kind != 'f') {
    auto real = [=](u64 a) { return from.kind == 's' ? double(i64(a)) : double(a); };
    if (to.kind == 'f') return Rounded(s, Lanewise(s, OF(WriteReal(to, real(from.Widen(a))))));
    if (s.Has("sat")) return Lanewise(s, OF(u64(std::clamp(Exact(from, from.Widen(a)), least, most))));
    return Lanewise(s, OF(to.Widen(from.Widen(a))));
  }
  using Rounding = double (*)(double);
  const Rounding round = s.Has("rni")   ? Rounding(std::nearbyint)
                         : s.Has("rzi") ? Rounding(std::trunc)
                         : s.Has("rmi") ? Rounding(std::floor)
                         : s.Has("rpi") ? Rounding(std::ceil)
                                        : +[](double value) { return value; };
  if (to.kind == 'f') return Rounded(s, Lanewise(s, OF(WriteReal(to, round(ReadReal(from, a))))));
  auto saturate = [=](double value) -> u64 {
    return value != value           ? 0
           : value >= double(most)  ? most
           : value <= double(least) ? least
                                    : __int128(value);
  };
  return Lanewise(s, OF(saturate(round(ReadReal(from, a)))));
}

// Besides copying, mov packs narrow registers into a wide one and unpacks them.
Action DecodeMove(const Statement& s) {
  const std::vector<int> to = s.operands[0].registers, from = s.operands[1].registers;
  if (to.size() == from.size()) return Lanewise(s, OF(a + 0));
  const int bits = s.types[0].bits / std::max(to.size(), from.size());
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      u64 whole = from.size() == 1 ? warp[from[0]][lane] : 0;
      for (size_t i = 0; i < from.size(); ++i) whole |= (warp[from[i]][lane] & LowBits(bits)) << i * bits;
      for (size_t i = 0; i < to.size(); ++i) warp[to[i]][lane] = whole >> i * bits;
    });
  };
}

}  // namespace

Action DecodeArithmetic(const Statement& s) {
  if (s.types.empty()) return {};
  if (s.opcode == "mov" && s.operands[1].offset == 0) return DecodeMove(s);
  if (s.opcode == "selp") return Lanewise(s, OF(c & 1 ? a : b));
  if (s.opcode == "setp") return DecodeComparison(s);
  if (s.opcode == "cvt") return DecodeConversion(s);
  return s.types[0].kind == 'f' ? DecodeFloat(s) : DecodeInteger(s);
}

}  // namespace emulator
