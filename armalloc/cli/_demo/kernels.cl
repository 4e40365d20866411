// Each kernel writes `out`, of h by w pixels. Its first input has in_h by in_w.
#define SIZES int h, int w, int in_h, int in_w
#define PIXEL const int x = get_global_id(0), y = get_global_id(1), i = y * w + x; \
              if (x >= w || y >= h) return
#define AT(row, column) plane[clamp(row, 0, in_h - 1) * in_w + clamp(column, 0, in_w - 1)]
#define BLUR(a, b, c, d, e) ((a + e + 4 * (b + d) + 6 * c) / 16)

float luma(__global const uchar *pixel) {
    return 0.299f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2];
}

__kernel void brightness(__global const uchar *photo, __global float *out, SIZES) {
    PIXEL;
    out[i] = luma(photo + 3 * i);
}

__kernel void shrink_x(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = BLUR(AT(y, 2*x - 2), AT(y, 2*x - 1), AT(y, 2*x), AT(y, 2*x + 1), AT(y, 2*x + 2));
}

__kernel void shrink_y(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = BLUR(AT(2*y - 2, x), AT(2*y - 1, x), AT(2*y, x), AT(2*y + 1, x), AT(2*y + 2, x));
}

__kernel void grow_x(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = 0.5f * (AT(y, x / 2) + AT(y, (x + 1) / 2));
}

__kernel void grow_y(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = 0.5f * (AT(y / 2, x) + AT((y + 1) / 2, x));
}

// Faint detail gains the most, so that strong edges get no halo.
__kernel void boost(__global const float *plane, __global const float *smooth,
                    __global float *out, SIZES) {
    PIXEL;
    const float detail = plane[i] - smooth[i];
    out[i] = detail + 1.5f * detail / (1 + fabs(detail) / 6);
}

__kernel void add(__global const float *a, __global const float *b, __global float *out, SIZES) {
    PIXEL;
    out[i] = a[i] + b[i];
}

__kernel void recolour(__global const uchar *photo, __global const float *plane,
                       __global uchar *out, SIZES) {
    PIXEL;
    const float change = plane[i] - luma(photo + 3 * i);
    for (int c = 3 * i; c < 3 * i + 3; c++)
        out[c] = convert_uchar_sat_rte(photo[c] + change);
}
