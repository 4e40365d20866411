"""A camera fills a ring of NV12 frames with padded rows. A network turns each into RGB.

Each frame is one dma-buf: a plane of luma, then a plane of chroma pairs at half the resolution.
"""

import mmap
import os
import tempfile

import numpy as np

import armalloc as am

HEIGHT, WIDTH = 32, 60
STRIDE = 64  # V4L2 calls it bytesperline
LUMA_BYTES, CHROMA_BYTES = HEIGHT * STRIDE, HEIGHT // 2 * STRIDE
RING = 4

YUV_TO_RGB = np.array([[1, 1, 1], [0, -0.344, 1.772], [1.402, -0.714, 0]], np.float32)


class Camera:
    """Files stand in for the dma-bufs that a V4L2 device exports with VIDIOC_EXPBUF."""

    def __init__(self):
        self.descriptors = []
        for _ in range(RING):
            with tempfile.TemporaryFile() as file:
                file.truncate(LUMA_BYTES + CHROMA_BYTES)
                self.descriptors.append(os.dup(file.fileno()))

    def capture(self, number):
        """Fill the next frame with a grey, and return its index, as VIDIOC_DQBUF does."""
        index = number % RING
        rows = np.frombuffer(mmap.mmap(self.descriptors[index], 0), np.uint8).reshape(-1, STRIDE)
        rows[:] = 255  # what the padding holds is the camera's affair
        rows[:HEIGHT, :WIDTH] = 16 + 40 * number
        rows[HEIGHT:, :WIDTH] = 128
        return index


def to_yuv(luma, chroma, yuv):
    yuv[..., 0] = luma[:, :WIDTH]
    yuv[..., 1:] = chroma.repeat(2, axis=0).repeat(2, axis=1) - np.float32(128)


def to_rgb(yuv, rgb):
    rgb[:] = (yuv @ YUV_TO_RGB).clip(0, 255).round()


def planes_of(descriptor):
    """There are two ways to deal with padding, and each plane shows one."""
    return {
        # Its tensor has the padding too, and the layer leaves that out: used in place.
        "luma": am.DmaBuf(descriptor, LUMA_BYTES),
        # Its tensor has only the pixels, and `row_stride` says where they are: copied.
        "chroma": am.DmaBuf(descriptor, CHROMA_BYTES, offset=LUMA_BYTES, row_stride=STRIDE),
    }


def main():
    net = am.Network()
    luma = net.add_input("luma", am.TensorInfo((HEIGHT, STRIDE), np.uint8))
    chroma = net.add_input("chroma", am.TensorInfo((HEIGHT // 2, WIDTH // 2, 2), np.uint8))
    yuv = net.add_layer(to_yuv, [luma, chroma], am.TensorInfo((HEIGHT, WIDTH, 3), np.float32))
    net.add_output("rgb", net.add_layer(to_rgb, [yuv], am.TensorInfo((HEIGHT, WIDTH, 3), np.uint8)))

    camera, brightness = Camera(), []
    ring = [planes_of(descriptor) for descriptor in camera.descriptors]
    with am.Runtime().load(net) as loaded:
        for planes in ring:
            loaded.import_inputs(planes)  # once for each frame of the ring, and not in each run
        for number in range(6):
            rgb = loaded.run(ring[camera.capture(number)])["rgb"]
            brightness.append(round(rgb.mean()))
    print(f"brightness {brightness}, {loaded.bytes_copied:,} bytes copied")


if __name__ == "__main__":
    main()
