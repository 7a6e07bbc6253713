// Derivatives work around a compiled function and inside one.

#include "tests/shardtensor/compile/scenario.h"

namespace shardtensor::test {
namespace {

TEST_CASE("compiled functions nest", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const TensorFunction inner =
        s.function([](Scenario::Inputs in) { return blurred(sin(in[0])); });
    const TensorFunction failing =
        s.function([](Scenario::Inputs in) { return roll(in[0], 1, 5); });
    TensorFunction outer;
    int depth = 0;
    outer = s.function([&](Scenario::Inputs in) {
      const ShardTensor u = inner({in[0] * 2});
      EXPECT(s.note_error([&] { failing({u}); }));
      return ++depth < 3 ? outer({u}) * u : s.function(inner)({u});
    });
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = outer({x});
    s.note(y);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("checkpoint works inside and around a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor rate = s.leaf(2);
    const TensorFunction step = [rate](Scenario::Inputs in) {
      return blurred(tanh(dropout(in[0], 0.2)) * rate);
    };
    const TensorFunction with_sum = [step](Scenario::Inputs in) {
      const ShardTensor u = step(in);
      return u - mean(u * u);
    };
    for (const TensorFunction& body : {step, with_sum}) {
      const TensorFunction inside =
          s.function([body](Scenario::Inputs in) { return sin(checkpoint(body, {in[0] * 2})); });
      const TensorFunction around = [compiled = s.function(body)](Scenario::Inputs in) {
        return checkpoint(compiled, in);
      };
      const TensorFunction both = s.function(
          [=](Scenario::Inputs in) { return checkpoint(inside, {around({blurred(in[0])})}); });
      for (const TensorFunction& fn : {inside, around, both}) {
        const ShardTensor x = s.leaf(1);
        const ShardTensor y = fn({fn({x})});
        s.note(y, Scenario::kRounding);
        sum(y * y).backward();
        s.note(x.grad(), Scenario::kRounding);
        s.note(rate.grad(), Scenario::kRounding);
      }
    }
  });
}

TEST_CASE("backward, grad and jvp work inside a compiled function", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor outside = exp(x);
    std::vector<ShardTensor> results;
    s.run([&] {
      sum(blurred(outside * x) * x).backward();
      results.push_back(x.grad() * 2);

      const ShardTensor middle = sin(x);
      const ShardTensor loss = sum(blurred(middle) * middle);
      const std::vector<ShardTensor> slopes = grad(loss, {x, middle}, {.create_graph = true});
      results.push_back(slopes[1]);
      results.push_back(grad(sum(slopes[0] * slopes[0]), {x})[0]);

      const ShardTensor made_inside = blurred(x.detach()).set_requires_grad();
      mean(made_inside * made_inside).backward();
      results.push_back(made_inside.grad());

      const auto square = [](const ShardTensor& p) { return blurred(p * p); };
      results.push_back(jvp(square, x.detach() + 1, cos(x.detach())).tangent * 3);
    });
    for (const ShardTensor& result : results) s.note(result, Scenario::kRounding);
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("grad reaches each tensor that a compiled function hands out", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor unused = s.leaf(2);
    ShardTensor middle;
    ShardTensor aside;
    ShardTensor constant;
    ShardTensor loss;
    s.run([&] {
      middle = sin(x);
      aside = middle * unused;
      constant = s.field(3) * 2;
      loss = sum(blurred(middle * constant) * middle);
    });
    EXPECT(!constant.requires_grad());
    for (const ShardTensor& slope : grad(loss, {middle, x, unused}, {.retain_graph = true}))
      s.note(slope, Scenario::kRounding);
    loss.backward();
    EXPECT(!unused.grad().defined());
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("independent results of a compiled function have a backward each", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = s.leaf(2);
    ShardTensor first;
    ShardTensor second;
    s.run([&] {
      first = sum(sin(x) * x);
      second = sum(exp(y) * x);
    });
    first.backward();
    EXPECT(!y.grad().defined());
    second.backward();
    s.note(x.grad(), Scenario::kRounding);
    s.note(y.grad(), Scenario::kRounding);
  });
}

TEST_CASE("a second backward through a compiled function needs retain_graph", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor loss =
        s.function([](Scenario::Inputs in) { return sum(blurred(sin(in[0])) * in[0]); })({x});
    loss.backward({.retain_graph = true});
    s.note(x.grad(), Scenario::kRounding);
    loss.backward();
    s.note(x.grad(), Scenario::kRounding);
    EXPECT_ERROR(loss.backward(), "retain_graph");

    // These operators save nothing, so whatever holds for them without compile holds with it.
    const ShardTensor y = s.leaf(2);
    const ShardTensor linear =
        s.function([](Scenario::Inputs in) { return sum(in[0] + roll(in[0], 1, 0)); })({y});
    linear.backward();
    s.note(full(s.spec, error_of([&] { linear.backward(); }).has_value()));
    s.note(y.grad(), Scenario::kRounding);
  });
}

TEST_CASE("overwriting a tensor before backward does the same under compile", "[ranks][devices]") {
  struct Case {
    ShardTensor (*fn)(const ShardTensor&);
    bool overwrites_output;
    bool throws;
  };
  // A fused gradient recomputes from the inputs, even those that no operator would have saved.
  const std::vector<Case> cases = {
      {[](const ShardTensor& u) { return sin(u) + 1; }, false, true},
      {[](const ShardTensor& u) { return sin(u + 1); }, false, false},
      {[](const ShardTensor& u) { return exp(u); }, false, false},
      {[](const ShardTensor& u) { return blurred(u); }, false, false},
      {[](const ShardTensor& u) { return pow(blurred(u), 3); }, false, false},
      {[](const ShardTensor& u) { return exp(u); }, true, true},
      {[](const ShardTensor& u) { return exp(u) + 1; }, true, false}};
  Scenario::check([&](Scenario& s) {
    for (const Case& each : cases) {
      for (const bool is_inside : {false, true}) {
        const ShardTensor x = s.leaf(1);
        const ShardTensor u = clone(x);
        ShardTensor y;
        const auto overwrite = [&] { (each.overwrites_output ? y : u).detach() *= 3; };
        s.run([&] {
          y = each.fn(u);
          if (is_inside) overwrite();
        });
        if (!is_inside) overwrite();
        const std::optional<Error> error = error_of([&] { sum(y).backward(); });
        EXPECT_EQ(error.has_value(), each.throws);
        if (!error) s.note(x.grad(), Scenario::kRounding);
      }
    }
  });
}

TEST_CASE("a write through a pointer before backward does the same under compile", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor offset = s.field(2);
    const ShardTensor y =
        s.function([&](Scenario::Inputs in) { return sin(blurred(in[0] + offset)); })({x});
    std::fill_n(offset.local().data<double>(), offset.local().numel(), 9);
    sum(y).backward();
    s.note(x.grad(), Scenario::kRounding);
  });
}

TEST_CASE("a compiled function may take an optimiser's step", "[ranks][devices]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor target = s.field(3);
    const ShardTensor weight = s.leaf(1);
    const ShardTensor by_hand = s.leaf(2);
    nn::Adam optimizer({{"weight", weight}}, {.learning_rate = 0.05});
    const TensorFunction train = s.function([&](Scenario::Inputs in) {
      optimizer.zero_grad();
      by_hand.clear_grad();
      mean(pow(blurred(weight * by_hand) - in[0], 2)).backward();
      const ShardTensor before = weight.detach() * 1;
      optimizer.step();
      const no_grad guard;
      by_hand -= 0.5 * by_hand.grad();
      return weight - before;
    });
    for (int step = 0; step < 4; ++step) s.note(train({target}), 1e-9);
    s.note(weight, 1e-9);
    s.note(by_hand, 1e-9);
  });
}

TEST_CASE("one rank may flush early in a compiled backward", "[ranks]") {
  Scenario::check([](Scenario& s) {
    const ShardTensor x = s.leaf(1);
    const ShardTensor y = s.leaf(2);
    ShardTensor first;
    ShardTensor second;
    s.run([&] {
      const ShardTensor shifted = sin(roll(x, 1, 0));
      first = shifted * x;
      second = shifted * y;
    });
    std::vector<ShardTensor> gradients;
    s.run([&] {
      gradients.push_back(grad(first, {x}, {.retain_graph = true, .gradient = y.detach()})[0]);
      const ShardTensor loss = sum(second * second);
      if (s.is_last_rank()) loss.local();
      gradients.push_back(grad(loss, {y})[0]);
    });
    for (const ShardTensor& gradient : gradients) s.note(gradient, Scenario::kRounding);
  });
}

}  // namespace
}  // namespace shardtensor::test
