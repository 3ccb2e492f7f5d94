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

_MMA = Template("""
__device__ __forceinline__ void rq_mma_$dtype(
    void* result, int a0, int a1, int a2, int a3, int b0, int b1, int c0, int c1, int c2, int c3) {
  int* d = (int*)result;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.${sign}8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(c0), "r"(c1), "r"(c2), "r"(c3));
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
    "rq_copy_async": """
__device__ __forceinline__ void rq_copy_async(void* shared, const void* from) {
  unsigned to = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from));
}""",
    "rq_commit_copies": """
__device__ __forceinline__ void rq_commit_copies() { asm volatile("cp.async.commit_group;"); }""",
    "rq_await_copies": """
template <int kPending> __device__ __forceinline__ void rq_await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
}""",
    "rq_load_matrices": """
__device__ __forceinline__ void rq_load_matrices(void* result, const void* row) {
  int* m = (int*)result;
  unsigned from = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(from));
}""",
    **{
        f"{name}_{dtype}": template.substitute(dtype=dtype, sign=sign, char=char)
        for name, template in (("rq_dp4a", _DP4A), ("rq_products", _PRODUCTS), ("rq_mma", _MMA))
        for dtype, sign, char in (("int8", "s", "signed char"), ("uint8", "u", "unsigned char"))
    },
}


def definitions(names: set[str]) -> str:
    """Guarded, since all the kernels of a module are compiled as one file."""
    return "".join(
        f"#ifndef {name.upper()}\n#define {name.upper()}{source}\n#endif\n"
        for name, source in SOURCES.items()
        if name in names
    )
