// The entry of a dynamic executable, in place of glibc's start files, which a cross build doesn't have.
// The loader has already initialised glibc, but leaves the program's own constructors to us.
#include <stdlib.h>

int main(int count, char **arguments);
extern void (*__init_array_start[])(void), (*__init_array_end[])(void);

__attribute__((used)) void regblock_start(long count, char **arguments) {
  for (void (**constructor)(void) = __init_array_start; constructor < __init_array_end; ++constructor) (*constructor)();
  exit(main(count, arguments));
}

// The stack holds the argument count, followed by the arguments. POWER's loader passes both in registers.
__asm__(".text\n.globl _start\n.type _start, %function\n.p2align 2\n_start:\n"
#if defined(__x86_64__)
        "mov (%rsp), %rdi\nlea 8(%rsp), %rsi\nand $-16, %rsp\ncall regblock_start\n"
#elif defined(__aarch64__)
        "ldr x0, [sp]\nadd x1, sp, 8\nbl regblock_start\n"
#elif defined(__riscv)
        "ld a0, 0(sp)\naddi a1, sp, 8\nandi sp, sp, -16\ncall regblock_start\n"
#elif defined(__powerpc64__)
        "bcl 20, 31, 1f\n1: mflr 12\naddis 2, 12, .TOC.-1b@ha\naddi 2, 2, .TOC.-1b@l\n"
        "clrrdi 1, 1, 4\nstdu 1, -128(1)\nbl regblock_start\nnop\n"
#elif defined(__s390x__)
        "lg %r2, 0(%r15)\nla %r3, 8(%r15)\nlghi %r0, -16\nngr %r15, %r0\naghi %r15, -160\nbrasl %r14, regblock_start\n"
#endif
);
