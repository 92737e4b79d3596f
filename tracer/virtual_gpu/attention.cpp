#include "tracer/virtual_gpu/attention.h"

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <c10/util/ScopeExit.h>
#include <torch/version.h>

#include "tracer/virtual_gpu/session.h"
#include "tracer/virtual_gpu/shape_rules.h"

namespace steptime::vgpu {
namespace {

constexpr int torch_version = (TORCH_VERSION_MAJOR * 100) + TORCH_VERSION_MINOR;

// AttentionBackend's numbers are those of at::SDPBackend.
static_assert(static_cast<int>(AttentionBackend::cudnn) == static_cast<int>(at::SDPBackend::cudnn_attention));

struct MathStart {
  int call;
  std::size_t position;
  std::uint64_t node;
};

thread_local bool in_noted_call = false;
thread_local std::optional<MathStart> math_start;  // of the last call that no fused kernel would take

std::vector<AttentionBackend> allowed_backends() {
  at::Context& context = at::globalContext();
  const bool must_repeat = context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
  const std::array enabled{context.userEnabledMathSDP(), context.userEnabledFlashSDP(),
                           context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP() && !must_repeat};
  std::vector<AttentionBackend> allowed;
  for (const at::SDPBackend backend : context.sDPPriorityOrder()) {
    const auto index = static_cast<std::size_t>(backend);
    if (index < enabled.size() && enabled.at(index)) allowed.push_back(static_cast<AttentionBackend>(index));
  }
  return allowed;
}

bool has_default_priority() {
  const auto order = at::globalContext().sDPPriorityOrder();
  return order[0] == at::SDPBackend::flash_attention && order[1] == at::SDPBackend::efficient_attention &&
         order[2] == at::SDPBackend::math;
}

// A jagged tensor's lengths make no difference to the choice.
TensorMeta operand_of(const at::Tensor& tensor) {
  if (!tensor.is_nested()) return meta_of(tensor);
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kJagged,
                              "steptime models nested tensors only in torch.jagged layout");
  std::vector<std::int64_t> sizes;
  for (const c10::SymInt& size : tensor.sym_sizes()) sizes.push_back(size.maybe_as_int().value_or(2));
  return meta_of(shaped(sizes, tensor.scalar_type()));
}

AttentionCall call_of(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const at::Tensor& mask,
                      double dropout, bool causal, bool grouped_query) {
  return {.query = operand_of(query),
          .key = operand_of(key),
          .value = operand_of(value),
          .mask = mask.defined() ? std::optional(operand_of(mask)) : std::nullopt,
          .dropout = dropout,
          .causal = causal,
          .grouped_query = grouped_query,
          .needs_gradient =
              c10::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() || value.requires_grad()),
          .mask_needs_gradient = mask.defined() && mask.requires_grad(),
          .allowed = allowed_backends(),
          // PyPI's builds before 2.11 ship a cuDNN too old to be preferred.
          .default_priority = torch_version >= 211 && has_default_priority(),
          .efficient_groups_queries = torch_version >= 214,
          .torch_release = torch_version};
}

std::int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::optional<at::Tensor>& mask, double dropout, bool causal, std::optional<double> /*scale*/,
                    bool grouped_query) {
  const AttentionCall call = call_of(query, key, value, mask.value_or(at::Tensor()), dropout, causal, grouped_query);
  const SessionLock session;
  const auto backend = choose_attention(call, session->recorder.facts.gpu.capability);
  if (!backend) {
    TORCH_CHECK(false, "No available kernel: none of the attention backends allowed here takes these inputs (",
                query.scalar_type(), ") on ", session->recorder.facts.gpu.id);
  }
  const int index = index_in(session->recorder.facts.attention_calls, call);
  if (backend == AttentionBackend::math)
    math_start = {.call = index, .position = session->recorder.log.position(), .node = next_autograd_node()};
  return static_cast<std::int64_t>(*backend);
}

// Sized (batch, heads, sequence, width), and stored with the sequence before the heads.
at::Tensor sequence_major(const at::Tensor& like, std::int64_t width) {
  return shaped({like.size(0), like.size(2), like.size(1), width}, like.scalar_type()).transpose(1, 2);
}

at::Tensor output_following_query(const Call& call) {
  const at::Tensor query = call.tensor("query");
  const std::int64_t width = call.tensor("value").size(3);
  if (width == query.size(3)) return dense_like(query);
  if (query.stride(2) > query.stride(1)) return sequence_major(query, width);
  return shaped({query.size(0), query.size(1), query.size(2), width}, query.scalar_type());
}

Values flash_forward(const Call& call) {
  const at::Tensor query = call.tensor("query");
  return {output_following_query(call),
          shaped(query.sizes().slice(0, 3), c10::kFloat),
          at::Tensor(),
          at::Tensor(),
          query.size(2),
          call.tensor("key").size(2),
          shaped({2}, c10::kUInt64),
          shaped({}, c10::kUInt64),
          shaped({0}, query.scalar_type())};
}

Values cudnn_forward(const Call& call) {
  const at::Tensor query = call.tensor("query");
  const bool for_backward = call["compute_log_sumexp"].toBool();
  return {output_following_query(call),
          for_backward ? shaped({query.size(0), query.size(1), query.size(2), 1}, c10::kFloat) : at::Tensor(),
          at::Tensor(),
          at::Tensor(),
          query.size(2),
          call.tensor("key").size(2),
          shaped({}, c10::kLong),
          shaped({}, c10::kLong),
          at::Tensor()};
}

// Packed operands are (tokens, heads, width).
Values cudnn_packed_forward(const Call& call) {
  const at::Tensor query = call.tensor("query");
  if (query.dim() != 3) return cudnn_forward(call);
  const bool for_backward = call["compute_log_sumexp"].toBool();
  return {shaped({query.size(0), query.size(1), call.tensor("value").size(-1)}, query.scalar_type()),
          for_backward ? shaped({query.size(1), query.size(0)}, c10::kFloat) : at::Tensor(),
          at::Tensor(),
          at::Tensor(),
          call["max_q"],
          call["max_k"],
          shaped({}, c10::kLong),
          shaped({}, c10::kLong),
          at::Tensor()};
}

Values efficient_forward(const Call& call) {
  const at::Tensor query = call.tensor("query");
  const std::int64_t rows = call["compute_log_sumexp"].toBool() ? (query.size(2) + 31) / 32 * 32 : 0;
  return {sequence_major(query, call.tensor("value").size(3)),
          shaped({query.size(0), query.size(1), rows}, c10::kFloat), shaped({}, c10::kLong), shaped({}, c10::kLong)};
}

Values backward_following_inputs(const Call& call) {
  return {dense_like(call.tensor("query")), dense_like(call.tensor("key")), dense_like(call.tensor("value"))};
}

Values efficient_backward(const Call& call) {
  Values gradients;
  for (const std::string_view name : {"query", "key", "value"})
    gradients.emplace_back(sequence_major(call.tensor(name), call.tensor(name).size(3)));
  const at::Tensor bias = call.tensor("attn_bias");
  const bool bias_gradient = bias.defined() && call["grad_input_mask"].toListRef()[3].toBool();
  gradients.emplace_back(bias_gradient ? shaped(bias.sizes(), bias.scalar_type()) : at::Tensor());
  return gradients;
}

}  // namespace

void install_attention_choice() { at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose); }

bool can_use_attention(AttentionBackend backend, const std::array<at::Tensor, 4>& operands, double dropout, bool causal,
                       bool grouped_query) {
  const auto& [query, key, value, mask] = operands;
  const AttentionCall call = call_of(query, key, value, mask, dropout, causal, grouped_query);
  const SessionLock session;
  session->recorder.facts.gpu_properties_read.insert("compute_capability");
  return std::ranges::count(call.allowed, backend) > 0 &&
         can_use(backend, call, session->recorder.facts.gpu.capability);
}

bool in_math_attention() { return in_noted_call && math_start.has_value(); }

void run_noting_math_attention(const std::function<void()>& attention) {
  math_start.reset();
  in_noted_call = true;
  const auto leave = c10::make_scope_exit([] { in_noted_call = false; });
  attention();
  const std::optional<MathStart> start = std::exchange(math_start, std::nullopt);
  if (!start) return;
  const LaunchSite site{
      .kind = LaunchSite::Kind::math_attention, .location = source_location(), .attention_call = start->call};
  const SessionLock session;
  Recorder& recorder = session->recorder;
  recorder.modules.set_site(start->node, next_autograd_node(), recorder.log.set_site(start->position, site));
}

Values attention_choice_kernel(const Call& call) {
  const auto backend =
      choose(call.tensor("query"), call.tensor("key"), call.tensor("value"), call.tensor("attn_mask"),
             call["dropout_p"].toDouble(), call["is_causal"].toBool(), std::nullopt, call["enable_gqa"].toBool());
  math_start.reset();  // it was only asked
  return {backend};
}

ShapeRules attention_shape_rules() {
  return {{"_scaled_dot_product_flash_attention", flash_forward},
          {"_scaled_dot_product_cudnn_attention", cudnn_forward},
          {"_cudnn_attention_forward", cudnn_packed_forward},
          {"_cudnn_attention_backward", backward_following_inputs},
          {"_scaled_dot_product_efficient_attention", efficient_forward},
          {"_scaled_dot_product_flash_attention_backward", backward_following_inputs},
          {"_scaled_dot_product_cudnn_attention_backward", backward_following_inputs},
          {"_scaled_dot_product_efficient_attention_backward", efficient_backward}};
}

}  // namespace steptime::vgpu
