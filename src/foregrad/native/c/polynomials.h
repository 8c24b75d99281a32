// Written by tests/native/fit_polynomials.py: weighted minimax fits by Lawson's iteration in mpmath.
#pragma once

// exp(x) = 1 + x + x^2 P(x) on [-0.3467, 0.3467], to a relative error of 1.4e-08.
FG_INLINE vf32 fg_exp_polynomial_f32(vf32 x) {
    vf32 p = splat_f32(0x1.6b7372p-10f);
    p = fma_f32(p, x, splat_f32(0x1.12279ep-7f));
    p = fma_f32(p, x, splat_f32(0x1.555716p-5f));
    p = fma_f32(p, x, splat_f32(0x1.5554b0p-3f));
    p = fma_f32(p, x, splat_f32(0x1.fffffep-2f));
    return p;
}

// exp(x) = 1 + x + x^2 P(x) on [-0.3467, 0.3467], to a relative error of 1.9e-17.
FG_INLINE vf64r fg_exp_polynomial_f64r(vf64r x) {
    vf64r p = splat_f64r(0x1.ae8b73c22ada5p-26);
    p = fma_f64r(p, x, splat_f64r(0x1.28a29a85ab631p-22));
    p = fma_f64r(p, x, splat_f64r(0x1.71de747e42cccp-19));
    p = fma_f64r(p, x, splat_f64r(0x1.a019a698bdffap-16));
    p = fma_f64r(p, x, splat_f64r(0x1.a01a017d84faep-13));
    p = fma_f64r(p, x, splat_f64r(0x1.6c16c17f30f9cp-10));
    p = fma_f64r(p, x, splat_f64r(0x1.11111111177e6p-7));
    p = fma_f64r(p, x, splat_f64r(0x1.5555555552109p-5));
    p = fma_f64r(p, x, splat_f64r(0x1.555555555553fp-3));
    p = fma_f64r(p, x, splat_f64r(0x1.0000000000005p-1));
    return p;
}

// log(1 + x) = x + x^2 P(x) on [-0.25, 0.5], to a relative error of 5.1e-09.
FG_INLINE vf32 fg_log_polynomial_f32(vf32 x) {
    vf32 p = splat_f32(-0x1.721d3ep-5f);
    p = fma_f32(p, x, splat_f32(0x1.ad4188p-4f));
    p = fma_f32(p, x, splat_f32(-0x1.0db586p-3f));
    p = fma_f32(p, x, splat_f32(0x1.28852ep-3f));
    p = fma_f32(p, x, splat_f32(-0x1.54eb54p-3f));
    p = fma_f32(p, x, splat_f32(0x1.9968f0p-3f));
    p = fma_f32(p, x, splat_f32(-0x1.00004ep-2f));
    p = fma_f32(p, x, splat_f32(0x1.5555a6p-2f));
    p = fma_f32(p, x, splat_f32(-0x1.000000p-1f));
    return p;
}

// log(1 + x) = x + x^2 P(x) on [-0.25, 0.5], to a relative error of 8.3e-18.
FG_INLINE vf64r fg_log_polynomial_f64r(vf64r x) {
    vf64r square = x * x;
    vf64r odd = splat_f64r(0x1.07f6c86d5b05cp-7);
    odd = fma_f64r(odd, square, splat_f64r(0x1.9fada769e2949p-5));
    odd = fma_f64r(odd, square, splat_f64r(0x1.f2ab5c0062a53p-5));
    odd = fma_f64r(odd, square, splat_f64r(0x1.10118d6da6a6fp-4));
    odd = fma_f64r(odd, square, splat_f64r(0x1.3b1ff7356443ap-4));
    odd = fma_f64r(odd, square, splat_f64r(0x1.745ce370581f2p-4));
    odd = fma_f64r(odd, square, splat_f64r(0x1.c71c70ed9a617p-4));
    odd = fma_f64r(odd, square, splat_f64r(0x1.24924929f808fp-3));
    odd = fma_f64r(odd, square, splat_f64r(0x1.9999999989670p-3));
    vf64r p = splat_f64r(-0x1.e0e3e2b0c818fp-6);
    p = fma_f64r(p, square, splat_f64r(-0x1.e9a76d9817adfp-5));
    p = fma_f64r(p, square, splat_f64r(-0x1.ffef4a9eaf05dp-5));
    p = fma_f64r(p, square, splat_f64r(-0x1.2463be444e788p-4));
    p = fma_f64r(p, square, splat_f64r(-0x1.555983953bcc3p-4));
    p = fma_f64r(p, square, splat_f64r(-0x1.99996e0576e9ap-4));
    p = fma_f64r(p, square, splat_f64r(-0x1.000000781f352p-3));
    p = fma_f64r(p, square, splat_f64r(-0x1.55555553fd4b5p-3));
    p = fma_f64r(p, square, splat_f64r(-0x1.0000000000dcep-2));
    p = fma_f64r(odd, x, p);
    p = fma_f64r(p, x, splat_f64r(0x1.55555555555c4p-2));
    p = fma_f64r(p, x, splat_f64r(-0x1.ffffffffffffbp-2));
    return p;
}

// sin(r) = r + r x P(x) with x = r^2 on [0, 0.63], to a relative error of 4.2e-09.
FG_INLINE vf32 fg_sin_polynomial_f32(vf32 x) {
    vf32 p = splat_f32(-0x1.991d00p-13f);
    p = fma_f32(p, x, splat_f32(0x1.1106c8p-7f));
    p = fma_f32(p, x, splat_f32(-0x1.555544p-3f));
    return p;
}

// sin(r) = r + r x P(x) with x = r^2 on [0, 0.62], to a relative error of 3.8e-18.
FG_INLINE vf64r fg_sin_polynomial_f64r(vf64r x) {
    vf64r p = splat_f64r(0x1.5d8b35a246a08p-33);
    p = fma_f64r(p, x, splat_f64r(-0x1.ae5e4b20295b3p-26));
    p = fma_f64r(p, x, splat_f64r(0x1.71de3554bcbf2p-19));
    p = fma_f64r(p, x, splat_f64r(-0x1.a01a019be8bbcp-13));
    p = fma_f64r(p, x, splat_f64r(0x1.111111110f72ep-7));
    p = fma_f64r(p, x, splat_f64r(-0x1.5555555555548p-3));
    return p;
}

// cos(r) = 1 + x P(x) with x = r^2 on [0, 0.63], to a relative error of 1.4e-10.
FG_INLINE vf32 fg_cos_polynomial_f32(vf32 x) {
    vf32 p = splat_f32(0x1.99de5ap-16f);
    p = fma_f32(p, x, splat_f32(-0x1.6c0c14p-10f));
    p = fma_f32(p, x, splat_f32(0x1.55554ap-5f));
    p = fma_f32(p, x, splat_f32(-0x1.000000p-1f));
    return p;
}

// cos(r) = 1 + x P(x) with x = r^2 on [0, 0.62], to a relative error of 6.2e-20.
FG_INLINE vf64r fg_cos_polynomial_f64r(vf64r x) {
    vf64r p = splat_f64r(-0x1.8f9ccd315b789p-37);
    p = fma_f64r(p, x, splat_f64r(0x1.1ee9c85771fcdp-29));
    p = fma_f64r(p, x, splat_f64r(-0x1.27e4f7d389a14p-22));
    p = fma_f64r(p, x, splat_f64r(0x1.a01a019c62e6cp-16));
    p = fma_f64r(p, x, splat_f64r(-0x1.6c16c16c14e28p-10));
    p = fma_f64r(p, x, splat_f64r(0x1.555555555554ap-5));
    p = fma_f64r(p, x, splat_f64r(-0x1.0000000000000p-1));
    return p;
}

// log(1 - erf(x)) = x P(x) - x on [0, 4], to a relative error of 5.0e-09.
FG_INLINE vf32 fg_erf_polynomial_f32(vf32 x) {
    vf32 p = splat_f32(0x1.38adb6p-17f);
    p = fma_f32(p, x, splat_f32(-0x1.efe028p-14f));
    p = fma_f32(p, x, splat_f32(0x1.4cf222p-11f));
    p = fma_f32(p, x, splat_f32(-0x1.b621eap-10f));
    p = fma_f32(p, x, splat_f32(0x1.5a3812p-13f));
    p = fma_f32(p, x, splat_f32(0x1.39c1e2p-6f));
    p = fma_f32(p, x, splat_f32(-0x1.a4f96ep-4f));
    p = fma_f32(p, x, splat_f32(-0x1.45f2fep-1f));
    p = fma_f32(p, x, splat_f32(-0x1.06eba8p-3f));
    return p;
}

// log(1 - erf(x)) = x P(x) - x on [0, 6], to a relative error of 2.2e-17.
FG_INLINE vf64r fg_erf_polynomial_f64r(vf64r x) {
    vf64r square = x * x;
    vf64r odd = splat_f64r(0x1.03f48cdb3b0e2p-48);
    odd = fma_f64r(odd, square, splat_f64r(0x1.db6158f3af538p-39));
    odd = fma_f64r(odd, square, splat_f64r(0x1.9f0fcaac9779bp-32));
    odd = fma_f64r(odd, square, splat_f64r(0x1.73a3129de02d8p-27));
    odd = fma_f64r(odd, square, splat_f64r(0x1.1c50f0bdd0a99p-24));
    odd = fma_f64r(odd, square, splat_f64r(-0x1.3146a4914db43p-21));
    odd = fma_f64r(odd, square, splat_f64r(-0x1.a405959b497ecp-19));
    odd = fma_f64r(odd, square, splat_f64r(0x1.f03d29758fafdp-16));
    odd = fma_f64r(odd, square, splat_f64r(-0x1.b29850d0c08a5p-16));
    odd = fma_f64r(odd, square, splat_f64r(-0x1.bca69112d58fbp-10));
    odd = fma_f64r(odd, square, splat_f64r(0x1.39668590c1faap-6));
    vf64r p = splat_f64r(-0x1.6d23f367f213dp-43);
    p = fma_f64r(p, square, splat_f64r(-0x1.7bda7bf5130a5p-35));
    p = fma_f64r(p, square, splat_f64r(-0x1.45a815adbcc90p-29));
    p = fma_f64r(p, square, splat_f64r(-0x1.2a716e213fda9p-25));
    p = fma_f64r(p, square, splat_f64r(0x1.6d28752075de9p-27));
    p = fma_f64r(p, square, splat_f64r(0x1.11065dc65223bp-19));
    p = fma_f64r(p, square, splat_f64r(-0x1.a9e021014b349p-19));
    p = fma_f64r(p, square, splat_f64r(-0x1.0e347aef89b59p-14));
    p = fma_f64r(p, square, splat_f64r(0x1.356634fe49d2ep-11));
    p = fma_f64r(p, square, splat_f64r(0x1.b6b6a0c5ddb14p-13));
    p = fma_f64r(p, square, splat_f64r(-0x1.a4f4e2a1aa763p-4));
    p = fma_f64r(odd, x, p);
    p = fma_f64r(p, x, splat_f64r(-0x1.45f306dc9c8cfp-1));
    p = fma_f64r(p, x, splat_f64r(-0x1.06eba8214db68p-3));
    return p;
}
