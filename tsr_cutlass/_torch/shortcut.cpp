// The dispatcher kernel that runs before the Python ones of products and convolutions.
// See shortcut.py.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

using Arguments = c10::ArrayRef<c10::IValue>;  // the positional ones

enum Kind { kProducts, kConvolution, kKinds };
enum Reason {
  kSooner,
  kNoGain,
  kNotHopper,
  kGrouped,
  kInTf32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kAskPython,  // this and the next are no reasons to go back, and have no counts
  kIfKnown     // go back if Python did so for the same arguments, or else ask it
};

constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

std::atomic<DispatchKey> policy_key = DispatchKey::Undefined;
std::atomic<size_t> policy_hash;
std::atomic<double> least_size;
std::atomic<double> calls[kKinds][kAskPython], flops[kKinds][kAskPython];
auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;  // it must outlive Python

// Calls that Python has handed back: each one's hash, with the reason in its last bits.
constexpr size_t kReasonBits = 15;
std::atomic<size_t> known[1 << 14];
thread_local size_t asked;  // the hash of the arguments that Python is deciding, or zero

struct Verdict {
  Reason reason = kAskPython;
  double flops = 0;
  // `flops` is for one element of the result, whose size is not yet known.
  bool is_per_result = false;
};

size_t with_policy(size_t call, size_t policy) {
  return c10::twang_mix64(call + policy) & ~kReasonBits;
}

std::atomic<size_t>& slot_of(size_t hash) { return known[(hash >> 32) % std::size(known)]; }

Reason recall(size_t call) {
  size_t const hash = with_policy(call, policy_hash), reason = slot_of(hash) ^ hash;
  return reason <= kReasonBits ? Reason(reason) : kAskPython;
}

// Hashes all that the cost models read: the device, shapes, strides and settings.
size_t hash_of(Arguments args) {
  size_t hash = at::globalContext().userEnabledCuDNN();
  auto add = [&](int64_t x) { hash = c10::twang_mix64(hash + x); };
  for (c10::IValue const& x : args) {
    if (x.isTensor() && x.toTensor().defined()) {
      at::Tensor const& tensor = x.toTensor();
      add(tensor.get_device()), add(tensor.dim());
      std::ranges::for_each(tensor.sizes(), add), std::ranges::for_each(tensor.strides(), add);
    } else if (x.isList()) {
      for (c10::IValue const& y : x.toListRef()) add(y.isBool() ? y.toBool() : y.toInt());
    }
    add(x.isBool() && x.toBool());
  }
  return hash;
}

Reason of_type(at::ScalarType type) {
  if (type == at::kDouble) return kFloat64;
  if (type == at::kHalf) return kFloat16;
  return type == at::kBFloat16 ? kBFloat16 : kAskPython;
}

bool allows_tf32(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
         at::Float32Precision::TF32;
}

// These two repeat `describe` and the first tests of `compute`, in products.py and convolution.py.

Verdict of_product(Arguments args) {
  at::Tensor const &a = args[args.size() - 2].toTensor(), &b = args.back().toTensor();
  double const work = 2.0 * a.numel() * (b.dim() > 1 ? b.size(-1) : 1);
  if (auto type = args[0].toTensor().scalar_type(); type != at::kFloat)
    return {of_type(type), work};
  char const* const forced = std::getenv("NVIDIA_TF32_OVERRIDE");
  if ((forced && std::string_view(forced) != "0") || allows_tf32(at::Float32Op::MATMUL)) return {};
  return {double(a.numel()) * b.numel() < least_size ? kSooner : kIfKnown, work};
}

Verdict of_convolution(Arguments args) {
  bool const is_backward = args.back().isList();  // of the gradients that are wanted
  Arguments const own = args.slice(is_backward);
  at::Tensor const &first = args[0].toTensor(), &x = own[0].toTensor(), &w = own[1].toTensor();
  if (!first.defined() || x.dim() < 3 || w.dim() < 3 || !x.numel() || !w.numel()) return {};
  bool const is_transposed = own[6].toBool(), is_grouped = own[8].toInt() != 1;
  Verdict found{kIfKnown, 2.0 * w.numel() / w.size(0), !is_transposed && !is_backward};
  if (!found.is_per_result) found.flops *= (is_transposed ? x : first).numel();
  if (is_backward) found.flops *= int(own[9].toBoolList()[0]) + int(own[9].toBoolList()[1]);
  if (auto type = args[1].toTensor().scalar_type(); type != at::kFloat) {
    found.reason = of_type(type);
  } else if (allows_tf32(at::Float32Op::CONV)) {
    found.reason = kInTf32;
  } else if (is_grouped) {
    found.reason = kGrouped;
  }
  return found;
}

struct Shortcut final : c10::OperatorKernel {
  Kind const kind;
  c10::SafeKernelFunction const python;
  size_t const arguments, positional;

  Shortcut(Kind kind, c10::OperatorHandle const& op)
      : kind(kind),
        python(op.getComputedKernelForDispatchKey(DispatchKey::BackendSelect)),
        arguments(op.schema().arguments().size()),
        positional(std::ranges::count(op.schema().arguments(), false, &c10::Argument::kwarg_only)) {
  }

  void operator()(c10::OperatorHandle const& op, DispatchKeySet keys, c10::Stack* stack) {
    DispatchKeySet const below = keys & kBelow;
    if (below.remove(DispatchKey::PythonDispatcher).highestPriorityTypeId() != policy_key) {
      return op.redispatchBoxed(below, stack);
    }
    Arguments const args(stack->data() + stack->size() - arguments, positional);
    auto [reason, work, is_per_result] = (kind == kProducts ? of_product : of_convolution)(args);
    size_t const hash = reason == kIfKnown ? hash_of(args) : 0;
    if (hash) reason = recall(hash);
    if (reason >= kAskPython) {
      auto const restore =
          c10::make_scope_exit([outer = std::exchange(asked, hash)] { asked = outer; });
      return python.callBoxed(op, keys, stack);
    }
    std::optional<at::NoTF32Guard> guard;  // another thread may yet turn the flag on
    if (kind == kProducts) guard.emplace();
    calls[kind][reason] += 1;
    op.redispatchBoxed(below, stack);
    flops[kind][reason] += work * (is_per_result ? stack->back().toTensor().numel() : 1);
  }
};

}  // namespace

extern "C" {

// The operator must have its Python kernel already.
void cover(Kind kind, char const* name, char const* overload) {
  struct : c10::WarningHandler {
    void process(c10::Warning const&) override {}
  } silent;  // PyTorch warns of the first kernel that covers another
  c10::WarningUtils::WarningHandlerGuard const guard(&silent);
  auto& dispatcher = c10::Dispatcher::singleton();
  c10::OperatorHandle const op = dispatcher.findSchemaOrThrow(name, overload);
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Shortcut>(kind, op));
  registrations.push_back(dispatcher.registerImpl(op.operator_name(), DispatchKey::BackendSelect,
                                                  kernel, std::nullopt, nullptr, "tsr_cutlass"));
}

void uncover() { registrations.clear(); }

void configure(char const* key, size_t hash, double size) {
  policy_key = c10::parseDispatchKey(key), policy_hash = hash, least_size = size;
}

// `policy` is the one that decided, which another thread may have replaced by now.
void remember(size_t policy, Reason reason) {
  if (size_t const hash = with_policy(asked, policy); asked) slot_of(hash) = hash | reason;
}

// Those since it was last asked.
void take_counts(Kind kind, Reason reason, double* counts) {
  counts[0] = calls[kind][reason].exchange(0), counts[1] = flops[kind][reason].exchange(0);
}

}  // extern "C"
