// The counts, as JSON for counters.py.
#include <algorithm>

#include "mock.h"

namespace mock {
namespace {

using BytesByDevice = std::map<int, size_t>;

// Each is the most that was in use since some moment. The first runs from the start.
struct Peaks {
  std::vector<BytesByDevice> since{1};
};

std::string json_string(const std::string& text) {
  std::string json = "\"";
  for (char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter;
  }
  return json + '"';
}

// The members of an array or an object.
struct JsonList {
  std::string members;

  void add(const std::string& json) { members += (members.empty() ? "" : ",") + json; }
  void add(const std::string& key, const std::string& json) { add(json_string(key) + ":" + json); }
  void add(const std::string& key, int64_t number) { add(key, std::to_string(number)); }
  std::string array() const { return "[" + members + "]"; }
  std::string object() const { return "{" + members + "}"; }
};

}  // namespace

void update_peaks(int device) {
  for (BytesByDevice& peak : global<Peaks>().since) {
    peak[device] = std::max(peak[device], device_at(device).bytes_in_use);
  }
}

extern "C" {

// Starts another record of the peaks, and returns its index.
int mock_cuda_new_peaks() {
  Lock lock;
  auto& peaks = global<Peaks>().since;
  peaks.emplace_back();
  for (int device = 0; device < settings().visible_gpus; ++device) update_peaks(device);
  return peaks.size() - 1;
}

// The text lasts until the thread's next call.
const char* mock_cuda_counts(int peaks_index) {
  Lock lock;
  const Counts& all = counts();
  JsonList fields, kernels, violations, in_use, peaks, contexts;
  for (const auto& [name, count] : all.kernels) kernels.add(name, count);
  for (const auto& violation : all.violations) violations.add(json_string(violation));
  for (int device = 0; device < settings().visible_gpus; ++device) {
    in_use.add(std::to_string(device_at(device).bytes_in_use));
    peaks.add(std::to_string(global<Peaks>().since.at(peaks_index)[device]));
    if (device_at(device).has_context) contexts.add(std::to_string(device));
  }
  fields.add("launches", all.launches);
  fields.add("copies", all.copies);
  fields.add("pageable_copies", all.pageable_copies);
  fields.add("uploaded_bytes", all.uploaded_bytes);
  fields.add("downloaded_bytes", all.downloaded_bytes);
  fields.add("captures", all.captures);
  fields.add("replays", all.replays);
  fields.add("graphs", all.graphs);
  fields.add("synchronisations", all.synchronisations);
  fields.add("thread_synchronisations", thread_synchronisations);
  fields.add("cudnn_plans", all.cudnn_plans);
  fields.add("convolution_flops", all.convolution_flops);
  fields.add("gemm_flops", all.gemm_flops);
  fields.add("allocations", all.allocations);
  fields.add("frees", all.frees);
  fields.add("pinned_bytes", all.pinned_bytes);
  fields.add("kernels", kernels.object());
  fields.add("device_bytes", in_use.array());
  fields.add("peak_device_bytes", peaks.array());
  fields.add("contexts", contexts.array());
  fields.add("violations", violations.array());
  thread_local std::string json;
  json = fields.object();
  return json.c_str();
}

}  // extern "C"
}  // namespace mock
