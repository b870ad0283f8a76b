// Which instruction-set extensions this process may use.
#include <string.h>
#include <sys/auxv.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>

static _Bool has_vector_state(void) {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return 0;
  __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return (a & 6) == 6;
}
#endif

REGBLOCK_EXPORT int regblock_has_extension(const char *name) {
#if defined(__x86_64__)
  unsigned a, b, c, d, basic = 0, extended = 0;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid_count(7, 0, &a, &extended, &c, &d);
  if (!strcmp(name, "avx2")) return has_vector_state() && extended & bit_AVX2;
  if (!strcmp(name, "fma")) return has_vector_state() && basic & bit_FMA;
  if (!strcmp(name, "f16c")) return has_vector_state() && basic & bit_F16C;
  if (!strcmp(name, "bmi2")) return !!(extended & bit_BMI2);
#elif defined(__riscv)
  if (!strcmp(name, "v")) return getauxval(AT_HWCAP) >> ('V' - 'A') & 1;
#elif defined(__powerpc64__)
  if (!strcmp(name, "arch_3_1")) return !!(getauxval(AT_HWCAP2) & PPC_FEATURE2_ARCH_3_1);
  if (!strcmp(name, "mma")) return !!(getauxval(AT_HWCAP2) & PPC_FEATURE2_MMA);
#endif
  return 0;
}
