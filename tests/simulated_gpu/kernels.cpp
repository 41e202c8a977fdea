// One kernel for all operations. It checks what CUDA checks, then runs the CPU's kernel on the same memory.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "device.h"

namespace simulated {
namespace {
using at::Tensor, c10::Device, c10::DispatchKey, c10::IValue, c10::Storage;

// The same as `Trait` in operations.py.
enum Trait { kSyncs = 1, kNotDeterministic = 2, kIndexes = 4, kCopies = 8, kSyncsWithoutSize = 16 };

// The memory of `storage` as that of another device. It keeps `storage` alive.
Storage relabelled(const Storage& storage, Device device) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  c10::DataPtr memory(const_cast<void*>(storage.data()), new Storage(storage), release, device);
  return {Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), c10::GetAllocator(device.type()), true};
}

void lay_out(const Tensor& tensor, Storage storage, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(std::move(storage));
  if (tensor.sizes() != like.sizes() || tensor.strides() != like.strides() || tensor.storage_offset() != like.storage_offset()) {
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  }
}

Tensor viewing(const Storage& storage, const Tensor& like) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  c10::InferenceMode mode(like.is_inference());
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(Storage(storage), keys, like.dtype());
  lay_out(tensor, storage, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Replaces each tensor in a value, also inside lists.
IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) items.push_back(mapped(item, replace));
  return items;
}

// One call's tensors and storages, each with its twin on the CPU.
struct Twins {
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

  Storage on_host(const Storage& storage) {
    for (auto& [ours, twin] : storages) if (ours.is_alias_of(storage)) return twin;
    return storages.emplace_back(storage, relabelled(storage, c10::kCPU)).second;
  }
  Tensor on_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [ours, twin] : tensors) if (ours.is_same(tensor)) return twin;
    return tensors.emplace_back(tensor, viewing(on_host(tensor.storage()), tensor)).second;
  }
  Storage on_device(const Storage& storage, Device device) {
    for (auto& [ours, twin] : storages) if (twin.is_alias_of(storage)) return ours;
    return storages.emplace_back(relabelled(storage, device), storage).first;
  }
  Tensor on_device(const Tensor& tensor, Device device) {
    for (auto& [ours, twin] : tensors) if (twin.is_same(tensor)) return ours;
    return viewing(on_device(tensor.storage(), device), tensor);
  }
  // The kernel may have resized its outputs, or given them other memory.
  void follow(Device device) {
    for (auto& [ours, twin] : storages) {
      if (ours.data() == twin.data()) continue;
      c10::DataPtr memory = twin.set_data_ptr(c10::DataPtr(twin.mutable_data(), c10::kCPU));
      memory.unsafe_set_device(ours.device());
      ours.set_data_ptr_noswap(std::move(memory));
      ours.set_nbytes(twin.nbytes());
    }
    for (auto& [ours, twin] : tensors) lay_out(ours, on_device(twin.storage(), device), twin);
  }
};

void copy(const Tensor& to, const Tensor& from, bool is_non_blocking) {
  for (const Tensor& each : {to, from}) if (each.is_cuda()) use(each.device().index());
  if (!to.numel()) return;
  Twins twins;
  Tensor target = twins.on_host(to), source = twins.on_host(from);
  bool is_pinned_target = to.is_cpu() && is_pinned(to.storage().data());
  if (is_non_blocking && is_pinned_target && to.is_non_overlapping_and_dense()) {
    // A transfer keeps nothing alive, and neither does this beyond the memory.
    Tensor bytes = target.new_empty_strided(to.sizes(), to.strides()).copy_(source);
    return copy_when_awaited([bytes, storage = to.storage(), address = to.data_ptr()] {
      memcpy(address, bytes.data_ptr(), bytes.nbytes());
    });
  }
  if (to.is_cpu() || (from.is_cpu() && !is_non_blocking)) synchronize();
  target.copy_(source);
}

struct Kernel final : c10::OperatorKernel {
  int traits;
  explicit Kernel(int traits) : traits(traits) {}

  // Gives the one device of the arguments. Only indices and single numbers may be on the CPU.
  Device checked_device(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments) const {
    std::optional<Device> device, other;
    auto note = [&](Device found) {
      if (found.is_cuda() && !found.has_index()) found.set_index(current_device());
      if (found.is_cuda() && !device) device = found;
      if (found != device) other = found;
    };
    for (size_t place = 0; place < arguments.size(); ++place) {
      const auto& argument = schema.arguments()[place];
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      bool is_index = traits & kIndexes && argument.name() == "indices";
      if (arguments[place].isDevice()) note(arguments[place].toDevice());
      mapped(arguments[place], [&](const Tensor& tensor) {
        if (!tensor.is_cpu() || (!is_index && (tensor.dim() || is_written))) note(tensor.device());
        return tensor;
      });
    }
    TORCH_CHECK(!(device && other), "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " and ", *other, "! (in ", schema.name(), ")");
    return device.value_or(Device(c10::kCUDA, current_device()));
  }

  // A mask must be counted on the host, and indices from the CPU must be copied.
  static bool indexing_syncs(c10::ArrayRef<IValue> arguments) {
    int indices = 0, masks = 0, on_cpu = 0;
    mapped(arguments[1], [&](const Tensor& index) {
      ++indices, masks += index.scalar_type() == c10::kBool, on_cpu += index.is_cpu();
      return index;
    });
    bool puts_host_value = arguments.size() > 3 && arguments[2].toTensor().is_cpu();
    bool is_masked_fill = puts_host_value && indices == 1 && masks == 1 && !arguments[3].toBool();
    return on_cpu || (!is_masked_fill && (masks || puts_host_value));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    size_t first = stack->size() - schema.arguments().size();
    auto arguments = torch::jit::last(stack, schema.arguments().size());
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    if (traits & kCopies) {
      copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
      return stack->resize(first + 1);
    }
    Device device = checked_device(schema, arguments);
    use(device.index());
    if (traits & kNotDeterministic) at::globalContext().alertNotDeterministic(schema.name().substr(6) + "_cuda");
    if (traits & kSyncs || (traits & kIndexes && indexing_syncs(arguments)) ||
        (traits & kSyncsWithoutSize && arguments.back().isNone())) {
      synchronize();
    }

    Twins twins;
    for (size_t place = 0; place < arguments.size(); ++place) {
      IValue& value = (*stack)[first + place];
      if (schema.arguments()[place].name() == "generator") {
        value = next_draws(value.toOptional<at::Generator>(), device.index());
      } else if (value.isDevice()) {
        value = Device(c10::kCPU);
      } else if (value.isStorage()) {
        TORCH_CHECK(value.toStorage().device() == device, "Attempted to set a storage on a different device");
        value = twins.on_host(value.toStorage());
      } else {
        value = mapped(value, [&](const Tensor& tensor) { return twins.on_host(tensor); });
      }
    }
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    twins.follow(device);
    for (size_t place = first; place < stack->size(); ++place) {
      (*stack)[place] = mapped((*stack)[place], [&](const Tensor& tensor) { return twins.on_device(tensor, device); });
    }
  }
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};
}  // namespace

extern "C" void add_kernel(const char* name, const char* overload, int traits) {
  Silence silence;  // the collectives have CUDA kernels already
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(traits)));
  new auto(c10::Dispatcher::singleton().registerImpl({name, overload}, DispatchKey::CUDA, std::move(kernel), {}, {}, "simulated"));
}
}  // namespace simulated
