// Each kernel writes `out`, of h by w pixels. Its first input has in_h by in_w.
#define SIZES int h, int w, int in_h, int in_w
#define PIXEL const long x = get_global_id(0), y = get_global_id(1), i = y * w + x; \
              if (x >= w || y >= h) return
// A driver for CPUs may call `clamp`, `fabs` and the like for each pixel, so these are macros.
#define CLAMP(a, low, high) ((a) < (low) ? (low) : (a) > (high) ? (high) : (a))
#define ACROSS(column) plane[y * in_w + CLAMP(column, 0, in_w - 1)]
#define DOWN(row) plane[CLAMP(row, 0, in_h - 1) * in_w + x]
#define BLUR(AT, n) ((AT(n - 2) + AT(n + 2) + 4 * (AT(n - 1) + AT(n + 1)) + 6 * AT(n)) / 16)
#define LUMA (0.299f * photo[3 * i] + 0.587f * photo[3 * i + 1] + 0.114f * photo[3 * i + 2])

__kernel void brightness(__global const uchar *photo, __global float *out, SIZES) {
    PIXEL;
    out[i] = LUMA;
}

__kernel void shrink_x(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = BLUR(ACROSS, 2 * x);
}

__kernel void shrink_y(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = BLUR(DOWN, 2 * y);
}

__kernel void grow_x(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = 0.5f * (ACROSS(x / 2) + ACROSS((x + 1) / 2));
}

__kernel void grow_y(__global const float *plane, __global float *out, SIZES) {
    PIXEL;
    out[i] = 0.5f * (DOWN(y / 2) + DOWN((y + 1) / 2));
}

// Faint detail gains the most, so that strong edges do not glow.
__kernel void boost(__global const float *plane, __global const float *smooth,
                    __global float *out, SIZES) {
    PIXEL;
    const float detail = plane[i] - smooth[i];
    out[i] = detail + 1.5f * detail / (1 + (detail < 0 ? -detail : detail) / 6);
}

__kernel void add(__global const float *a, __global const float *b, __global float *out, SIZES) {
    PIXEL;
    out[i] = a[i] + b[i];
}

__kernel void recolour(__global const uchar *photo, __global const float *plane,
                       __global uchar *out, SIZES) {
    PIXEL;
    const float change = plane[i] - LUMA + 0.5f;
    for (int c = 0; c < 3; c++) {
        const int level = photo[3 * i + c] + change;
        out[3 * i + c] = CLAMP(level, 0, 255);
    }
}
