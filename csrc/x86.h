// What an x86-64 processor can run. Not by __builtin_cpu_supports, which needs a runtime library
// that clang-cl does not link.
#pragma once

#include <cpuid.h>

namespace rondel {

struct X86Features {
  bool avx2 = false;                    // with FMA and F16C
  bool avx512 = false;                  // F, BW, DQ and VL
  bool vnni = false, bfloat16 = false;  // each with all before it
  bool amd = false;
};

inline X86Features x86_features() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
    return {};
  // The system must save the wide registers too, when it switches threads.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(saved, kYmmState) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2))
    return {};
  const bool avx512 =
      has(saved, kZmmState) && has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool vnni = avx512 && has(c, bit_AVX512VNNI);
  const bool bfloat16 = vnni && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVX512BF16);
  const bool amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
  return {true, avx512, vnni, bfloat16, amd};
}

}  // namespace rondel
