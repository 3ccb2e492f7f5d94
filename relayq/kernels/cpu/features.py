"""LLVM IR that asks the CPU which generation of code it can run, using nothing that any CPU lacks."""

from collections import defaultdict
from collections.abc import Sequence

from relayq.kernels.kernel import GENERATION

# For each leaf, subleaf and register of CPUID, the bit of each flag. Flags have the kernel's names.
_CPUID = {
    (1, 0, "ecx"): {"ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23}
    | {"osxsave": 27, "avx": 28, "f16c": 29},
    (7, 0, "ebx"): {"bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, "ecx"): {"avx512vbmi": 1, "avx512_vbmi2": 6, "gfni": 8, "avx512_vnni": 11, "avx512_bitalg": 12}
    | {"avx512_vpopcntdq": 14},
    (7, 0, "edx"): {"avx512_fp16": 23, "amx_int8": 25},
    (7, 1, "eax"): {"avx_vnni": 4, "avx512_bf16": 5},
    (0x80000001, 0, "ecx"): {"abm": 5, "sse4a": 6, "xop": 11, "fma4": 16},
}
# The registers that the operating system must save, as bits of XCR0.
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6}
# Likewise on AArch64, for AT_HWCAP and AT_HWCAP2.
_HWCAP = {16: {"asimdhp": 10, "asimddp": 20, "sve": 22}, 26: {"sve2": 1, "i8mm": 13}}


def fixed_generation(number: int) -> str:
    return f"define i32 @{GENERATION}() {{\n  ret i32 {number}\n}}\n"


def found_generation(generations: Sequence[Sequence[str]], is_x86: bool) -> str:
    """The function returns the number, from 1, of the first list of flags that the CPU has, or else -1.

    It asks once, since CPUID takes microseconds in a virtual machine.
    """
    tests = [f"%chosen{len(generations)} = add i32 0, -1"]
    for i, flags in reversed(list(enumerate(generations))):
        tests += (_x86_test if is_x86 else _arm_test)(f"%fits{i}", flags)
        tests.append(f"%chosen{i} = select i1 %fits{i}, i32 {i + 1}, i32 %chosen{i + 1}")
    body = "\n  ".join(tests)
    return f"""
@relayq_found_generation = internal global i32 0
declare i64 @getauxval(i64)
define i32 @{GENERATION}() {{
  %known = load atomic i32, ptr @relayq_found_generation monotonic, align 4
  %is_first = icmp eq i32 %known, 0
  br i1 %is_first, label %ask, label %answer
answer:
  ret i32 %known
ask:
  {body}
  store atomic i32 %chosen0, ptr @relayq_found_generation monotonic, align 4
  ret i32 %chosen0
}}
"""


def _mask(bits: dict[str, int], flags: Sequence[str]) -> int:
    return sum(1 << bit for flag, bit in bits.items() if flag in flags)


def _x86_test(result: str, flags: Sequence[str]) -> list[str]:
    """In assembly, since LLVM would be free to test the bits with the very instructions in question."""
    state = max((mask for flag, mask in _SAVED_STATE.items() if flag in flags), default=0)
    flags = [*flags, "osxsave"] if state else flags

    def require(register: str, mask: int) -> list[str]:
        return [f"notl %{register}", f"testl $${mask:#x}, %{register}", "jnz 1f"] if mask else []

    by_leaf: dict[tuple[int, int], list[str]] = defaultdict(list)
    for (leaf, subleaf, register), bits in _CPUID.items():
        by_leaf[leaf, subleaf] += require(register, _mask(bits, flags))
    code = ["xorl %esi, %esi"]
    for (leaf, subleaf), checks in by_leaf.items():
        if checks:  # A leaf beyond the highest that the CPU has would give another leaf's bits.
            code += [f"movl $${leaf & 0x80000000:#x}, %eax", "cpuid", f"cmpl $${leaf:#x}, %eax", "jb 1f"]
            code += [f"movl $${leaf:#x}, %eax", f"movl $${subleaf}, %ecx", "cpuid", *checks]
    if state:
        code += ["xorl %ecx, %ecx", "xgetbv", *require("eax", state)]
    assembly = "; ".join([*code, "incl %esi", "1:"])
    registers = "={si},~{ax},~{bx},~{cx},~{dx},~{flags}"
    return [
        f'{result}.word = call i32 asm sideeffect "{assembly}", "{registers}"()',
        f"{result} = icmp ne i32 {result}.word, 0",
    ]


def _arm_test(result: str, flags: Sequence[str]) -> list[str]:
    code = []
    for entry, bits in _HWCAP.items():
        mask, name = _mask(bits, flags), f"{result}.{entry}"
        code += [
            f"{name}.all = call i64 @getauxval(i64 {entry})",
            f"{name}.some = and i64 {name}.all, {mask}",
        ]
        code.append(f"{name} = icmp eq i64 {name}.some, {mask}")
    return [*code, f"{result} = and i1 {', '.join(f'{result}.{entry}' for entry in _HWCAP)}"]
