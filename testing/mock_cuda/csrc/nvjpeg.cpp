// nvJPEG, as far as torchvision's decoder uses it. It reads a file's header, and decodes nothing.
// No wheel that PyTorch needs has nvjpeg.h, so its few constants are repeated here.
#include <algorithm>
#include <span>

#include "mock.h"

namespace mock {
namespace {

enum JpegStatus { kJpegSuccess = 0, kBadJpeg = 3, kJpegFailed = 6, kArchitectureMismatch = 7 };
enum Subsampling { kUnknown = -1, k444, k422, k420, k440, k411, k410, kGrey };
constexpr int kHardwareBackend = 3, kMaxComponents = 4;
constexpr size_t kFrameHeaderBytes = 6, kComponentBytes = 3;

using Bytes = std::span<const uint8_t>;

int big_endian(Bytes bytes, size_t at) { return bytes[at] << 8 | bytes[at + 1]; }

// The body of the "start of frame" segment (ITU-T T.81, B.2.2), or nothing.
Bytes frame_header(Bytes file) {
  if (file.size() < 2 || big_endian(file, 0) != 0xffd8) return {};
  for (size_t at = 2; at + 4 <= file.size() && file[at] == 0xff;) {
    const int marker = file[at + 1];
    if (marker == 0xff) {  // padding
      ++at;
      continue;
    }
    const size_t length = big_endian(file, at + 2);  // which counts its own two bytes
    if (length < 2 || at + 2 + length > file.size()) break;
    if (0xc0 <= marker && marker <= 0xc2) return file.subspan(at + 4, length - 2);
    at += 2 + length;
  }
  return {};
}

// By the luma samples for each chroma sample: across in the high four bits, down in the low.
Subsampling subsampling_of(int luma_sampling) {
  const std::map<int, Subsampling> known = {{0x11, k444}, {0x21, k422}, {0x22, k420},
                                            {0x12, k440}, {0x41, k411}, {0x42, k410}};
  return known.contains(luma_sampling) ? known.at(luma_sampling) : kUnknown;
}

JpegStatus as_jpeg_status(cudaError_t error) { return error ? kJpegFailed : kJpegSuccess; }

}  // namespace

extern "C" {

// Like a T4, the card has no decoder in hardware.
JpegStatus nvjpegCreateEx(int backend, void*, void*, unsigned, void**) {
  use_current_device();
  return backend == kHardwareBackend ? kArchitectureMismatch : kJpegSuccess;
}

JpegStatus nvjpegGetImageInfo(void*, const uint8_t* file, size_t size, int* components,
                              Subsampling* subsampling, int* widths, int* heights) {
  const Bytes header = frame_header({file, size});
  if (header.size() < kFrameHeaderBytes + kComponentBytes) return kBadJpeg;
  const int height = big_endian(header, 1), width = big_endian(header, 3), count = header[5];
  const int sampling = header[kFrameHeaderBytes + 1], across = sampling >> 4, down = sampling & 15;
  if (!height || !width || !count || count > kMaxComponents || !across || !down) return kBadJpeg;
  *components = count;
  *subsampling = count == 1 ? kGrey : subsampling_of(sampling);
  std::fill_n(widths, count, (width + across - 1) / across);
  std::fill_n(heights, count, (height + down - 1) / down);
  widths[0] = width;
  heights[0] = height;
  return kJpegSuccess;
}

JpegStatus nvjpegDecodeJpegTransferToDevice(void*, void*, void*, void*, cudaStream_t stream) {
  return as_jpeg_status(submit(stream, {Work::Kind::kCopy, "nvJPEG"}));
}

JpegStatus nvjpegDecodeJpegDevice(void*, void*, void*, void*, cudaStream_t stream) {
  return as_jpeg_status(launch(stream, {Work::Kind::kKernel, "nvJPEG"}));
}

}  // extern "C"
}  // namespace mock
