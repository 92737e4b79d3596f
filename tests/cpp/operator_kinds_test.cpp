// What an operator is, as the table of traits and the work rules say.
#include <gtest/gtest.h>

#include "costmodel/calibrated/coefficients.h"
#include "operator_builder.h"

namespace steptime::test {
namespace {

TEST(Traits, FollowTheTable) {
  const struct {
    const char* name;
    Trait trait;
    bool has;
  } rows[] = {
      {"aten::add_", Trait::in_place, true},
      {"aten::add", Trait::in_place, false},
      {"aten::addmm", Trait::cublas, true},
      {"mine::addmm", Trait::cublas, false},
      {"nccl::all_reduce", Trait::collective, true},
      {"nccl::all_reduce", Trait::aten, false},
      {"aten::log", Trait::slow_function, true},
      {"aten::logical_and", Trait::slow_function, false},
      {"aten::_scaled_dot_product_flash_attention_backward", Trait::backward, true},
      {"aten::_scaled_dot_product_flash_attention_backward", Trait::efficient, false},
  };
  for (const auto& [name, trait, has] : rows) EXPECT_EQ(has_trait(name, trait), has) << name;
}

template <class Shape>
Shape shape_of(const Operator& op) {
  return std::get<Shape>(modelled_work(op).kernels.at(0).sweep);
}

TEST(SweepShapes, ComeFromTheWorkRules) {
  const TensorMeta table = tensor({8, 64});
  const Op softmax = Op("_softmax").with("self", table).gives(table);
  EXPECT_EQ(shape_of<RowShape>(softmax.with("dim", 1)).kind, RowShape::Kind::softmax);
  EXPECT_EQ(shape_of<RowShape>(softmax.with("dim", 1)).length, 64);
  EXPECT_EQ(shape_of<RowShape>(softmax.with("dim", 0)).kind, RowShape::Kind::outer_softmax);
  EXPECT_EQ(shape_of<ElementwiseShape>(Op("gelu").with("self", table).gives(table)).function, Function::slow);
  EXPECT_TRUE(
      shape_of<ElementwiseShape>(Op("add").with("self", table).with("other", tensor({64})).gives(table)).broadcasts);
}

TEST(Coefficients, AreNamedAsInTheShippedFileAndHavePriors) {
  using namespace calibrated;
  const Coefficient piece{.family = Family::any,
                          .term = Term::memory,
                          .of = cause::percent_of_cache,
                          .knot = 50,
                          .scope = Scope::line,
                          .chips = "compute"};
  const Coefficient exponent{
      .family = Family::product, .term = Term::math, .of = cause::padding.in("tensor"), .is_exponent = true};
  EXPECT_EQ(piece.name(), "any.memory.percent_of_cache<50@line=compute");
  EXPECT_EQ(exponent.name(), "product.math.tensor_padding^");
  EXPECT_EQ(prior_of(piece).highest, 0);  // a larger cache makes nothing slower
  EXPECT_DOUBLE_EQ(prior_of(exponent).spread, 0.1);
}

}  // namespace
}  // namespace steptime::test
