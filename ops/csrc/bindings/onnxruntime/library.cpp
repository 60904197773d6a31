// The library's entry point: offers every operator to ONNX Runtime, once for each provider.
#include <deque>

#include "bindings/onnxruntime/node.h"

namespace roiserve::ort {
namespace {

// No exception may cross the C interface.
template <class Body>
Status* status_of(const char* name, Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const bool callers_fault = dynamic_cast<const std::invalid_argument*>(&error);
    const std::string message = std::string(name) + ": " + error.what();
    return CreateStatus(callers_fault ? kInvalidArgument : kRuntimeException, message.c_str());
  }
}

struct Offer : CustomOp {
  Operator definition;
  bool on_cuda;

  struct Node {
    const Offer& offer;
    Kernel kernel;
  };

  static const Offer& from(const CustomOp* op) { return *static_cast<const Offer*>(op); }

  Offer(const Operator& offered, bool cuda) : CustomOp{}, definition(offered), on_cuda(cuda) {
    version = kApiVersion;
    GetName = [](auto* op) { return from(op).definition.name; };
    GetExecutionProviderType = [](auto* op) {
      return from(op).on_cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetInputTypeCount = [](auto* op) { return from(op).definition.inputs.size(); };
    GetInputType = [](auto* op, size_t i) { return from(op).definition.inputs[i].type; };
    GetInputCharacteristic = [](auto* op, size_t i) {
      return from(op).definition.inputs[i].presence;
    };
    GetInputMemoryType = [](auto*, size_t) { return kProvidersMemory; };
    GetOutputTypeCount = [](auto* op) { return from(op).definition.outputs.size(); };
    GetOutputType = [](auto* op, size_t i) { return from(op).definition.outputs[i]; };
    GetOutputCharacteristic = [](auto*, size_t) { return kRequired; };
    GetVariadicInputMinArity = GetVariadicInputHomogeneity = [](auto*) { return 1; };
    GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](auto*) { return 1; };

    CreateKernelV2 = [](auto* op, auto*, const NodeInfo* info, void** node) {
      const Offer& offer = from(op);
      return status_of(offer.definition.name,
                       [&] { *node = new Node{offer, offer.definition.create(Attributes(info))}; });
    };
    KernelComputeV2 = [](void* untyped, Context* context) {
      const Node& node = *static_cast<Node*>(untyped);
      return status_of(node.offer.definition.name, [&] {
        Call call(context, node.offer.on_cuda);
        node.kernel(call);
      });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
  }
};

// Sessions keep pointers to the domain and its operators, so these live as long as the process.
Domain* create_domain() {
  Domain* domain = nullptr;
  check(CreateCustomOpDomain("roiserve", &domain));
  auto& offers = *new std::deque<Offer>;
  for (const auto& operators :
       {convolution_operators(), pooling_operators(), selection_operators()}) {
    for (const Operator& definition : operators) {
      check(CustomOpDomain_Add(domain, &offers.emplace_back(definition, false)));
#ifdef ROISERVE_CUDA
      check(CustomOpDomain_Add(domain, &offers.emplace_back(definition, true)));
#endif
    }
  }
  return domain;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] Status* RegisterCustomOps(SessionOptions* options,
                                                                    const ApiBase* base) {
  const Function* api = base->GetApi(kApiVersion);
  table = api ? api : base->GetApi(1);  // which is enough to report the fault
  return status_of("roiserve", [&] {
    require(api, std::string("needs ONNX Runtime 1.18 or later, not ") + base->GetVersionString());
    static Domain* const domain = create_domain();
    check(AddCustomOpDomain(options, domain));
  });
}

}  // namespace roiserve::ort
