// Gives a CPU build of torch a device "cuda" whose memory is the host's. See pretend_gpu.py.
//
// An op on it relabels its tensors as the CPU's, runs the CPU's kernel and labels them back. It
// refuses the mixtures of devices that CUDA refuses and, on request, what would make the host wait.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

extern "C" {
int sync_debug_mode = 0;
}

namespace at {
namespace {

struct Hooks : CUDAHooksInterface {
  explicit Hooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks);

using Guard = c10::impl::FakeGuardImpl<kCUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

const std::set<std::string> kReadValues = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"};
const std::set<std::string> kTakeCpuIndices = {"index", "_index_put_impl_"};

void relabel(const Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const bool could_change = impl->allow_tensor_metadata_change();
  impl->storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  impl->set_allow_tensor_metadata_change(true);
  impl->set_storage_keep_dtype(impl->storage());
  impl->set_allow_tensor_metadata_change(could_change);
  impl->_change_backend_component_keys(device);
}

void collect(const IValue& value, std::vector<Tensor>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) collect(item, tensors);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(sizeof("aten::") - 1);
  std::vector<Tensor> on_gpu;
  bool waits = kReadValues.count(name);
  IValue* value = stack->data() + stack->size() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    const bool is_index = argument.name() == "indices" && kTakeCpuIndices.count(name);
    std::vector<Tensor> tensors;
    collect(*value, tensors);
    for (const Tensor& tensor : tensors) {
      waits |= is_index && tensor.scalar_type() == kBool;
      if (tensor.is_cuda()) {
        on_gpu.push_back(tensor);
      } else if (is_index || name == "copy_") {
        waits = true;
      } else {
        const bool written = argument.alias_info() && argument.alias_info()->isWrite();
        TORCH_CHECK(!tensor.dim() && !written, "Expected all tensors to be on the same device, ",
                    "but ", argument.name(), " of ", name, " is on the CPU");
      }
    }
    if (value->isDevice()) *value = Device(kCPU);
    if (value->isStorage())  // of set_, which labels it back through its tensor
      value->toStorage().mutable_data_ptr().unsafe_set_device(kCPU);
    ++value;
  }
  TORCH_CHECK(!(waits && sync_debug_mode), "called a synchronizing CUDA operation: ", name);

  for (const Tensor& tensor : on_gpu) relabel(tensor, kCPU);
  const auto label_back = c10::make_scope_exit([&] {
    for (const Tensor& tensor : on_gpu) relabel(tensor, Device(kCUDA, 0));
  });
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  if (name != "copy_")
    for (const IValue& result : torch::jit::last(*stack, schema.returns().size()))
      collect(result, on_gpu);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// These have one kernel for all devices, which looks for the device's own code.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"copy_", "convolution", "_convolution", "convolution_backward",
                           "native_group_norm", "native_layer_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace
}  // namespace at
