// For a host without AVX-512: each builtin that the avx512 target uses, as a call to SIMDe's portable version.
#pragma once
