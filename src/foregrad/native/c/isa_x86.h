// What AVX2 and AVX-512 spell alike. FG_HALF is the operand modifier for the low half of a register.
#pragma once

// Clang 22 applies operand modifiers wrongly to registers 16 to 31, which "x" leaves out.
#ifdef __clang__
#define FG_VECTOR "x"
#else
#define FG_VECTOR "v"
#endif

#define FG_X86_FLOAT(T, suffix) \
    FG_ASM1(v##T, sqrt_##T, v##T, "vsqrt" suffix " %1, %0") \
    FG_ASM1(v##T, round_##T, v##T, FG_ROUND suffix " $8, %1, %0") \
    FG_ASM1(v##T, floor_##T, v##T, FG_ROUND suffix " $9, %1, %0") \
    FG_ASM1(v##T, ceil_##T, v##T, FG_ROUND suffix " $10, %1, %0") \
    FG_ASM1(v##T, trunc_##T, v##T, FG_ROUND suffix " $11, %1, %0") \
    FG_ASM2(v##T, fg_at_least_##T, "vmax" suffix " %1, %2, %0") \
    FG_ASM2(v##T, fg_at_most_##T, "vmin" suffix " %1, %2, %0")
FG_X86_FLOAT(f32, "ps")
FG_X86_FLOAT(f64r, "pd")

FG_ASM1(vi32, fg_unpack_u8, vbits, "vpmovzxbd %x1, %0")
FG_ASM1(vi32, fg_unpack_i8, vbits, "vpmovsxbd %x1, %0")
FG_ASM1(vi32, fg_unpack_i16, vbits, "vpmovsxwd %" FG_HALF "1, %0")
FG_ASM1(vf32, fg_unpack_f16, vbits, "vcvtph2ps %" FG_HALF "1, %0")
FG_ASM1(vbits, fg_pack_f16, vf32, "vcvtps2ph $0, %1, %" FG_HALF "0")

FG_ASM1(vi64r, fg_widen_i32_i64, vi32, "vpmovsxdq %" FG_HALF "1, %0")
FG_ASM1(vf64r, fg_widen_i32_f64, vi32, "vcvtdq2pd %" FG_HALF "1, %0")
FG_ASM1(vf64r, fg_widen_f32_f64, vf32, "vcvtps2pd %" FG_HALF "1, %0")
FG_ASM1(vf32, fg_shorten_f64_f32, vf64r, "vcvtpd2ps %1, %" FG_HALF "0")
FG_ASM1(vi32, fg_shorten_f64_i32, vf64r, "vcvttpd2dq %1, %" FG_HALF "0")
