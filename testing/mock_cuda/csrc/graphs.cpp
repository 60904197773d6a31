// Graphs: the work of a capture, done again at each replay.
#include "mock.h"

struct CUgraphExec_st {
  std::vector<mock::Work> nodes;
};

namespace mock {
extern "C" {

// PyTorch asks only for the count, to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  Lock lock;
  if (nodes) return refuse(cudaErrorNotSupported, "a graph's nodes are not mocked");
  return answer(count, graph->nodes.size());
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Lock lock;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  Lock lock;
  ++counts().graphs;
  return answer(executable, new CUgraphExec_st{graph->nodes});
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

// Python's collector can call this at any moment, and so spoil a capture.
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  Lock lock;
  if (auto error = check_capture_modes("cudaGraphExecDestroy")) return error;
  --counts().graphs;
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Lock lock;
  const Stream& stream = stream_of(handle);
  if (stream.capture) {
    return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported,
                                      "a replay on a stream that is being captured");
  }
  if (auto error = check_legacy_stream(stream, "a replay")) return error;
  check_for_escape("a replay");
  ++counts().replays;
  for (const Work& node : executable->nodes) perform(node);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace mock
