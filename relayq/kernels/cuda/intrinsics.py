"""The few lines of CUDA C that TIR cannot express. A kernel's source gets only those that it calls.

Sixteen bytes, the most that one instruction moves, are a *chunk*. TVM would split a call that returns a
vector into a call for each lane, so these return chunks through their first argument, as four words.
"""

from string import Template

_SHARED = """
template <int kChunks> __device__ __forceinline__ int4* rq_shared(int slot) {
  __shared__ __align__(128) int4 memory[kChunks];
  return memory + slot;
}"""

_DP4A = Template("""
__device__ __forceinline__ int rq_dp4a_$dtype(int a, int b, int sum) {
  asm("dp4a.${sign}32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}""")

_PRODUCTS = Template("""
__device__ __forceinline__ int rq_products_$dtype(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += ($char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}""")

_MMA_HEAD = """
__device__ __forceinline__ void rq_mma_$dtype(
    void* result, int a0, int a1, int a2, int a3, int b0, int b1, int c0, int c1, int c2, int c3) {
  int* d = (int*)result;"""

_MMA_OPERANDS = """
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(c0), "r"(c1), "r"(c2), "r"(c3));"""

# Turing's instruction takes a quarter of the same registers: 8 of the 16 rows, and 16 of the 32 bytes.
_MMA = Template(
    _MMA_HEAD
    + """
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.${sign}8.s8.s32 \""""
    + _MMA_OPERANDS
    + """
#else
  auto quarter = [](int& x, int& y, int a, int b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.${sign}8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(x), "+r"(y) : "r"(a), "r"(b));
  };
  quarter(c0, c1, a0, b0), quarter(c2, c3, a1, b0), quarter(c0, c1, a2, b1), quarter(c2, c3, a3, b1);
  d[0] = c0, d[1] = c1, d[2] = c2, d[3] = c3;
#endif
}"""
)

# TF32 has float16's 11 bits and float32's range, and lies in the registers as four bytes do.
_FLOAT_MMA = Template(
    _MMA_HEAD
    + """
#if __CUDA_ARCH__ >= 800
  auto round = [](int& x) { asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__int_as_float(x))); };
  round(a0), round(a1), round(a2), round(a3), round(b0), round(b1);
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 \""""
    + _MMA_OPERANDS
    + """
#else
  const int a[] = {a0, a1, a2, a3}, b[] = {b0, b1}, lane = threadIdx.x % 32;
  d[0] = c0, d[1] = c1, d[2] = c2, d[3] = c3;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      float x = __int_as_float(__shfl_sync(~0u, a[i / 2 + k / 4 * 2], lane / 4 * 4 + k % 4));
      float w = __int_as_float(__shfl_sync(~0u, b[k / 4], (lane % 4 * 2 + i % 2) * 4 + k % 4));
      d[i] = __float_as_int(__fmaf_rn(x, w, __int_as_float(d[i])));
    }
#endif
}"""
).substitute(dtype="float32")

# From sm_86 on, ptxas makes one instruction of two conversions and their pack. Before it a conversion runs at
# a quarter of the rate, and adding 1.5 * 2^23 is the quicker way to round.
_NARROW = Template("""
__device__ __forceinline__ int rq_narrow_$dtype(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 860
  auto pack = [](float low, float high, int above) {
    asm("cvt.pack.sat.${sign}8.s32.b32 %0, %1, %2, %0;"
        : "+r"(above) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return above;
  };
  return pack(a, b, pack(c, d, 0));
#else
  auto code = [](float x) { return __float_as_int(fminf(fmaxf(x, $low), $low + 255) + 12582912.f); };
  return __byte_perm(__byte_perm(code(a), code(b), 0x40), __byte_perm(code(c), code(d), 0x40), 0x5410);
#endif
}""")

# Floats of one sign are ordered as their bits are: forwards as int if positive, and else backwards.
_EXTREME = Template("""
template <bool kLook> __device__ __forceinline__ void rq_note_$kind(const void* place, float x) {
  if (kLook && f${kind}f(x, *(volatile const float*)place) == *(volatile const float*)place) return;
  if (__float_as_int(x) >= 0) atomic$same((int*)place, __float_as_int(x));
  else atomic$other((unsigned*)place, __float_as_uint(x));
}""")

SOURCES: dict[str, str] = {
    "rq_same": """
__device__ __forceinline__ int rq_same(int i) { return i; }""",
    "rq_ticket": """
template <int kSeed> __device__ int rq_ticket() {
  static unsigned drawn;
  return drawn++;
}""",
    "rq_either": """
__device__ __forceinline__ const void* rq_either(bool first, const void* a, const void* b) {
  return first ? a : b;
}""",
    "rq_word": """
__device__ __forceinline__ int* rq_word(void* start, int i) { return (int*)start + i; }""",
    "rq_within": """
__device__ __forceinline__ bool rq_within(int i, int extent) { return (unsigned)i < (unsigned)extent; }""",
    "rq_pack": """
__device__ __forceinline__ int rq_pack(unsigned char a, unsigned char b, unsigned char c, unsigned char d) {
  uchar4 bytes = make_uchar4(a, b, c, d);
  return *(int*)&bytes;
}""",
    # Before sm_86 the sums already keep the slow converter busy, so the byte becomes the low bits of 2^23.
    "rq_widen": """
__device__ __forceinline__ float rq_widen(unsigned byte) {
#if __CUDA_ARCH__ >= 860
  return __uint2float_rn(byte);
#else
  return __int_as_float(__byte_perm(byte, 0x4B000000, 0x7440)) - 8388608.f;
#endif
}""",
    "rq_byte": """
__device__ __forceinline__ unsigned char rq_byte(int word, int number) {
  unsigned byte = __byte_perm(word, 0, 0x4440 + number);
  __builtin_assume(byte < 256);
  return byte;
}""",
    "rq_load": """
template <int kBytes> __device__ __forceinline__ void rq_load(void* result, const void* address) {
  int* words = (int*)result;
  if (kBytes == 4) words[0] = *(const int*)address;
  if (kBytes == 8) { int2 v = *(const int2*)address; words[0] = v.x, words[1] = v.y; }
  if (kBytes == 16) {
    int4 v = *(const int4*)address;
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
}""",
    # nvcc moves a load of read-only data down past a barrier, and past the products that are to hide it.
    "rq_fetch": """
template <int kBytes> __device__ __forceinline__ void rq_fetch(void* result, const void* from) {
  int* w = (int*)result;
  if (kBytes == 4) asm volatile("ld.global.ca.b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  if (kBytes == 8) asm volatile("ld.global.ca.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  if (kBytes == 16)
    asm volatile("ld.global.ca.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
}""",
    "rq_store": """
__device__ __forceinline__ void rq_store(const void* to, int x) { *(int*)to = x; }
__device__ __forceinline__ void rq_store(const void* to, int x, int y) { *(int2*)to = make_int2(x, y); }
__device__ __forceinline__ void rq_store(const void* to, int x, int y, int z, int w) {
  *(int4*)to = make_int4(x, y, z, w);
}""",
    # Shared memory is declared here and not in TIR, where TVM would add barriers of its own around it.
    "rq_shared": _SHARED,
    # The argument only keeps the allocation from which TVM takes the size to launch with.
    "rq_large_shared": """
extern __shared__ __align__(128) int4 rq_launch_memory[];
__device__ __forceinline__ int4* rq_large_shared(void*, int slot) { return rq_launch_memory + slot; }""",
    # relayq's own call of nvcc has code for each architecture, and each needs only its own kernels. Any
    # other call has one for all of them, which is why no intrinsic needs more than sm_75.
    "rq_is_for": """
template <int kFirst, int kTooNew> __device__ __forceinline__ bool rq_is_for() {
#if defined(RQ_EACH_ARCHITECTURE) && defined(__CUDA_ARCH__)
  if (__CUDA_ARCH__ < 10 * kFirst || __CUDA_ARCH__ >= 10 * kTooNew) return __trap(), false;
#endif
  return true;
}""",
    "rq_copy_async": """
template <int kCached> __device__ __forceinline__ void rq_copy_async(void* shared, const void* from) {
#if __CUDA_ARCH__ >= 800
  unsigned to = __cvta_generic_to_shared(shared);
  if (kCached) asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from));
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from));
#else
  *(int4*)shared = *(const int4*)from;
#endif
}""",
    "rq_commit_copies": """
__device__ __forceinline__ void rq_commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}""",
    "rq_await_copies": """
template <int kPending> __device__ __forceinline__ void rq_await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
#endif
}""",
    "rq_load_matrices": """
__device__ __forceinline__ void rq_load_matrices(void* result, const void* row) {
  int* m = (int*)result;
  unsigned from = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(from));
}""",
    "rq_mma_float32": _FLOAT_MMA,
    "rq_note_max": _EXTREME.substitute(kind="max", same="Max", other="Min"),
    "rq_note_min": _EXTREME.substitute(kind="min", same="Min", other="Max"),
    **{
        f"rq_{name}_{dtype}": template.substitute(dtype=dtype, sign=sign, char=char, low=low)
        for name, template in (("dp4a", _DP4A), ("products", _PRODUCTS), ("mma", _MMA), ("narrow", _NARROW))
        for dtype, sign, char, low in (
            ("int8", "s", "signed char", "-128.f"),
            ("uint8", "u", "unsigned char", "0.f"),
        )
    },
}


def definitions(names: set[str]) -> str:
    """Guarded, since all the kernels of a module are compiled as one file."""
    return "".join(
        f"#ifndef {name.upper()}\n#define {name.upper()}{source}\n#endif\n"
        for name, source in SOURCES.items()
        if name in names
    )
