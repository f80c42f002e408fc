// Stands before the Python kernels of aten's products. See shortcut.py.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr at::ScalarType kTypes[] = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};
constexpr int kTypeCount = std::size(kTypes);
constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

std::atomic<DispatchKey> policy_key = DispatchKey::Undefined;
std::atomic<double> least_size;
std::atomic<double> calls[kTypeCount], flops[kTypeCount];
auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // it must outlive Python

// flags.py and products.py then decide how to keep the product out of TF32.
bool may_use_tf32() {
  char const* const forced = std::getenv("NVIDIA_TF32_OVERRIDE");
  return (forced && std::string_view(forced) != "0") ||
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

struct Shortcut final : c10::OperatorKernel {
  c10::SafeKernelFunction const python;
  int const arguments, positional;  // A and B are the last two that are positional

  Shortcut(c10::OperatorHandle const& op, std::vector<c10::Argument> const& all)
      : python(op.getComputedKernelForDispatchKey(DispatchKey::BackendSelect)),
        arguments(all.size()),
        positional(std::ranges::count(all, false, &c10::Argument::kwarg_only)) {}

  void operator()(c10::OperatorHandle const& op, DispatchKeySet keys, c10::Stack* stack) {
    DispatchKeySet const below = keys & kBelow;
    if (below.remove(DispatchKey::PythonDispatcher).highestPriorityTypeId() != policy_key) {
      return op.redispatchBoxed(below, stack);
    }
    auto const args = stack->end() - arguments;
    at::Tensor const &a = args[positional - 2].toTensor(), &b = args[positional - 1].toTensor();
    at::ScalarType const type = args[0].toTensor().scalar_type();
    int const row = std::ranges::find(kTypes, type) - kTypes;
    bool const is_small = double(a.numel()) * b.numel() < least_size;
    if (row == kTypeCount || (type == at::kFloat && (!is_small || may_use_tf32()))) {
      return python.callBoxed(op, keys, stack);
    }
    calls[row] += 1;
    flops[row] += 2.0 * a.numel() * (b.dim() > 1 ? b.size(-1) : 1);
    at::NoTF32Guard const guard;  // another thread may yet turn the flag on
    op.redispatchBoxed(below, stack);
  }
};

}  // namespace

extern "C" {

// The operator must have its Python kernel already.
void cover(char const* name, char const* overload) {
  struct : c10::WarningHandler {
    void process(c10::Warning const&) override {}
  } silent;  // PyTorch warns of the first kernel that covers another
  c10::WarningUtils::WarningHandlerGuard const guard(&silent);
  auto& dispatcher = c10::Dispatcher::singleton();
  c10::OperatorHandle const op = dispatcher.findSchemaOrThrow(name, overload);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<Shortcut>(op, op.schema().arguments()));
  registrations.push_back(dispatcher.registerImpl(op.operator_name(), DispatchKey::BackendSelect,
                                                  kernel, std::nullopt, nullptr, "tsr_cutlass"));
}

void uncover() { registrations.clear(); }

void configure(char const* key, double size) {
  policy_key = c10::parseDispatchKey(key), least_size = size;
}

// Those of kTypes[row], since it was last asked.
void take_counts(int row, double* counts) {
  counts[0] = calls[row].exchange(0), counts[1] = flops[row].exchange(0);
}

}  // extern "C"
