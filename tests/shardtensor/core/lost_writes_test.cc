#include <functional>
#include <numeric>
#include <utility>

#include "tests/support/gpus.h"
#include "tests/support/training.h"

namespace shardtensor::test {
namespace {

ShardTensor counting_matrix(const DeviceMesh& mesh) {
  return arange(ShardSpec(mesh, {3, 3}, {Shard(0)}), {.dtype = DType::kFloat64});
}

TEST_CASE("a write to a copy that NumPy would make a view throws while its source is in use",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    using Copier = std::function<ShardTensor(const ShardTensor&)>;
    const std::vector<std::pair<const char*, Copier>> copiers = {
        {"select", [](const ShardTensor& x) { return select(x, 0, 0); }},
        {"split", [](const ShardTensor& x) { return split(x, 3, 1)[2]; }},
        {"split", [](const ShardTensor& x) { return split(x, {1}, 0)[1]; }},
        {"unbind", [](const ShardTensor& x) { return unbind(x)[1]; }},
        {"reshape", [](const ShardTensor& x) { return reshape(x, {9}); }},
        {"flatten", [](const ShardTensor& x) { return flatten(x); }},
        {"broadcast_to", [](const ShardTensor& x) { return broadcast_to(x, {2, 3, 3}); }},
        {"flip", [](const ShardTensor& x) { return flip(x, 0); }},
        {"diagonal", [](const ShardTensor& x) { return diagonal(x); }},
        {"real", [](const ShardTensor& x) { return real(x); }},
        {"einsum", [](const ShardTensor& x) { return einsum("ij->ji", {x}); }},
        {"select", [](const ShardTensor& x) { return select(transpose(x), 0, 1); }},
        {"select", [](const ShardTensor& x) { return select(flip(flatten(x)), 0, 1); }},
        {"reshape", [](const ShardTensor& x) { return slice(reshape(x, {9}), 0, 2, 5); }}};
    for (const auto& [name, copier] : copiers) {
      set_context(name);
      ShardTensor x = counting_matrix(mesh);
      const ShardTensor copy = copier(x);
      const Values before = values_in(copy);
      EXPECT_ERROR(copy += 1, name, "slice", "clone");
      EXPECT_ERROR(assign(copy, 0), name);
      EXPECT_ERROR(exp(copy, copy), name);
      EXPECT_ERROR(copy.local().fill(0), name);
      EXPECT_EQ(values_in(copy), before);
      EXPECT_EQ(values_in(clone(copy) += 1)[0], before[0] + 1);
      x = {};
      EXPECT_EQ(values_in(copy += 1)[0], before[0] + 1);
    }
    const ShardTensor z = complex(counting_matrix(mesh), 1);
    EXPECT_ERROR(imag(z) += 1, "imag");
  });
}

TEST_CASE("map and stencil do not write to such a copy either, but a leaf is its own variable",
          "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor x = counting_matrix(DeviceMesh(world, {-1}, on_backend()));
    const ShardTensor copy = flip(x);
    EXPECT_ERROR(map<double>(copy, x, [](double value) { return value; }), "map", "flip");
    EXPECT_ERROR(stencil<double>(copy, with_halo(x, {.width = {1, 1}}),
                                 [](At<double> at) { return at(0, 1); }),
                 "stencil", "flip");
    sum(copy.set_requires_grad()).backward();
    nn::Sgd({{"copy", copy}}, {.learning_rate = 1}).step();
    EXPECT_EQ(values_in(copy)[0], 7.0);
  });
}

TEST_CASE("a write to a temporary of selected elements throws", "[ranks][devices]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor x = along(mesh, {1, -2, 3});
    const ShardTensor index = along(mesh, {2, 0}, DType::kInt64);
    EXPECT_ERROR(assign(masked_select(x, x > 0), 0), "assign", "masked_select", "where(");
    EXPECT_ERROR(compress(x > 0, x, 0) *= 2, "multiply", "compress");
    EXPECT_ERROR(index_select(x, 0, index) += 1, "index_select", "index_add");
    const ShardTensor rows = index_select(x, 0, index);
    EXPECT_EQ(values_in(rows += 1), (Values{4, 2}));
    index_add(x, 0, index, rows, x);
    where(x < 0, 0, x, x);
    EXPECT_EQ(values_in(x), (Values{3, 0, 7}));
  });
}

TEST_CASE("a copy of a temporary can be written to, also if a gradient keeps the temporary",
          "[ranks][devices]") {
  on_any_ranks([](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor a = full(ShardSpec(mesh, {2, 3}, {Shard(0)}), 4.0).set_requires_grad();
    const auto doubled_roots = [](const std::vector<ShardTensor>& in) {
      const ShardTensor y = reshape(sqrt(in[0]), {6});
      return y *= 2;
    };
    sum(doubled_roots({a}) + checkpoint(doubled_roots, {a})).backward();
    EXPECT_EQ(values_in(a.grad()), Values(6, 1.0));
    const ShardTensor sums = einsum("ij->i", {a.detach()});
    EXPECT_EQ(values_in(sums += 1), Values(2, 13.0));
  });
}

TEST_CASE("assigning to a temporary view does not compile") {
  CHECK_FALSE(std::is_assignable_v<Tensor, Tensor>);
  CHECK_FALSE(std::is_assignable_v<ShardTensor, ShardTensor>);
  CHECK(std::is_assignable_v<Tensor&, Tensor>);
}

TEST_CASE("ghost cells get the values from before a write during their exchange",
          "[ranks][devices]") {
  on_ranks({1, 2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    for (const int64_t length : {4, 100000}) {
      const ShardSpec spec(mesh, {2 * world.size(), length}, {Shard(0)});
      const auto ghosts_after = [&](const std::function<void(const ShardTensor&)>& write) {
        const ShardTensor u =
            with_halo(zeros(spec), {.width = {1, 0}, .boundary = {Periodic(), Periodic()}});
        assign(u, 1);
        HaloExchange exchange = start_halo_exchange(u);
        write(u);
        exchange.wait();
        EXPECT_EQ(min(u).item<int>(), 2);
        return u.local_with_halo().slice(0, 0, 4, 3).to_vector<double>();
      };
      const Values ones(2 * length, 1.0);
      EXPECT_EQ(ghosts_after([](const ShardTensor& u) { u += 1; }), ones);
      EXPECT_EQ(ghosts_after([](const ShardTensor& u) { assign(transpose(u), 2); }), ones);
      EXPECT_EQ(ghosts_after([](const ShardTensor& u) { u.local_with_halo().fill(2); }),
                Values(2 * length, 2.0));
      if (!mesh.device().is_cpu()) continue;
      EXPECT_EQ(ghosts_after([&](const ShardTensor& u) {
                  std::fill_n(u.local().data<double>(), 2 * length, 2.0);
                }),
                ones);
    }
  });
}

// This module has two buffers and a parameter, whose `forward` is any function of its members.
class Stateful : public nn::Module {
 public:
  Stateful(const ShardTensor& initial, std::function<void(Stateful&)> update)
      : mean(register_buffer("mean", initial)),
        spare(zeros_like(initial)),
        gain(register_parameter("gain", initial)),
        update_(std::move(update)) {
    register_buffer("spare", spare);
  }

  ShardTensor mean;
  ShardTensor spare;
  ShardTensor gain;

 protected:
  ShardTensor forward(const ShardTensor& x) override {
    update_(*this);
    return x;
  }

 private:
  std::function<void(Stateful&)> update_;
};

TEST_CASE("assigning another tensor to a module's registered handle throws", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor one = full(whole(mesh, {2}), 1.0);
    const auto fails = [&](const char* name, const std::function<void(Stateful&)>& update) {
      nn::Sequential net{Stateful(one, update)};
      EXPECT_ERROR(net(one), name, "assign(");
      EXPECT_ERROR(net.state_dict(), std::string("0.") + name);
    };
    fails("mean", [](Stateful& self) { self.mean = 0.5 * self.mean + 1; });
    fails("mean", [](Stateful& self) { self.mean = where(self.mean > 0, self.mean, 0); });
    fails("mean", [](Stateful& self) { std::swap(self.mean, self.spare); });
    fails("spare", [](Stateful& self) { self.spare = self.spare + 1; });
    fails("gain", [](Stateful& self) { self.gain = self.gain * 2; });

    // Other handles on the old tensors do not hide it.
    for (const auto member : {&Stateful::mean, &Stateful::spare}) {
      Stateful module(one, [=](Stateful& self) { self.*member = self.*member + 1; });
      const ShardTensor earlier = module.*member;
      EXPECT_ERROR(module(one), "assign(");
      EXPECT(earlier.defined());
    }
    Stateful swapped(one, [](Stateful&) {});
    swapped(one);
    std::swap(swapped.mean, swapped.gain);
    EXPECT_ERROR(swapped.state_dict(), "assign(");

    Stateful outside(one, [](Stateful&) {});
    nn::DataParallel parallel(outside, mesh);
    outside.mean = outside.mean * 2;
    EXPECT_ERROR(parallel.state_dict(), "mean");
  });
}

TEST_CASE("a module may reassign copies of its handles, and write to its tensors in place") {
  const DeviceMesh mesh(World::alone(), {1});
  Stateful first(full(whole(mesh, {2}), 1.0), [](Stateful& self) {
    for (ShardTensor copy : {self.mean, self.spare, self.gain}) copy = copy * 2;
    self.mean = assign(self.mean, 0.5 * self.mean + 1);
    self.spare += 1;
  });
  Stateful moved = std::move(first);
  for (int step = 0; step < 2; ++step) moved(zeros(whole(mesh, {2})));
  EXPECT_EQ(values_in(moved.state_dict().at("mean")), Values(2, 1.75));
  EXPECT_EQ(values_in(moved.state_dict().at("spare")), Values(2, 2.0));
}

TEST_CASE("a module that keeps the original of a registered copy throws") {
  const DeviceMesh mesh(World::alone(), {1});
  const ShardTensor weight = full(whole(mesh, {2}), 0.5);
  const ShardTensor buffer = reshape(zeros(whole(mesh, {1, 2})), {2});
  Custom module;
  module.fn = [&](const nn::Arguments& x) { return x[0].tensor() * (buffer += weight); };
  module.register_buffer("buffer", buffer);
  module(weight);
  EXPECT_EQ(values_in(module.state_dict().at("buffer")), Values(2, 0.5));
  module.register_parameter("weight", weight);
  EXPECT_ERROR(module(weight), "weight", "keep the result");
}

TEST_CASE("backward notices that saved memory was refilled through a pointer", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardSpec spec(mesh, {4}, {Shard(0)});
    const ShardTensor w = full(spec, 1.0).set_requires_grad();
    const auto refused = [&](const ShardTensor& loss, const std::function<void()>& refill) {
      refill();
      EXPECT_ERROR(world.agree([&] { loss.backward(); }), "backward", "overwritten", "clone()");
    };
    Values buffer = {1, 2, 3, 4};
    const Tensor borrowed = borrow(buffer.data(), {4});
    const auto refill = [&] { std::ranges::reverse(buffer); };
    refused(sum(w * borrowed), refill);
    const auto captures = [=](const std::vector<ShardTensor>& in) { return in[0] * borrowed; };
    refused(sum(checkpoint(captures, {w})), refill);

    // The pointer is taken before the tensor is saved, and after.
    const Tensor ops = Tensor::zeros({4}, DType::kFloat64);
    auto* const cells = ops.data<double>();
    refused(sum(w * ops), [&] { std::fill_n(cells, 4, 7.0); });
    const ShardTensor x = full(spec, 3.0);
    refused(sum(w * x), [&] { x.local().data<double>()[0] = 5; });

    const ShardTensor y = full(spec, 3.0);
    const ShardTensor loss = sum(w * borrowed * y);
    EXPECT_EQ(y.local().data<double>()[0], 3.0);
    loss.backward();
    EXPECT_EQ(values_in(w.grad()), (Values{3, 6, 9, 12}));
  });
}

TEST_CASE("a checkpoint whose captured variable has moved on throws in backward", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor w =
        full(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {4}, {Shard(0)}), 1.0)
            .set_requires_grad();
    double time = 1;
    const ShardTensor loss =
        sum(checkpoint([&](const std::vector<ShardTensor>& in) { return sin(in[0] * time); }, {w}));
    time = 2;
    EXPECT_ERROR(loss.backward({.retain_graph = true}), "did not do the same", "by value");
    EXPECT_ERROR(loss.backward(), "did not do the same");
  });
}

TEST_CASE("a view of a parameter, or a result of one, from before replication throws", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    nn::Linear net(mesh, 2, 2);
    const ShardTensor early = transpose(net.weight());
    const ShardTensor doubled = net.weight() * 2;
    const nn::DataParallel model(net, mesh);
    EXPECT_ERROR(sum(doubled).backward(), "weight", "inside forward");
    EXPECT_ERROR(early * 2, "multiply", "inside forward");
    EXPECT_EQ((transpose(net.weight()) * 2).shape(), (Shape{2, 2}));
  });
}

TEST_CASE("a view that forward took of gathered parameters can be used after the call", "[ranks]") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    Custom module;
    const ShardTensor weight = module.register_parameter("weight", full(whole(mesh, {2, 2}), 3.0));
    ShardTensor last;
    module.fn = [&](const nn::Arguments& x) {
      return matmul(x[0].tensor(), last = transpose(weight));
    };
    nn::DataParallel model(module, mesh, {.shard_parameters = true});
    model(wavy({2, 2}, 0));
    EXPECT_EQ(sum(last).item<double>(), 12.0);
  });
}

TEST_CASE("local_map refuses to give every part the same random values", "[ranks]") {
  on_ranks({1, 2}, [](World& world) {
    const ShardTensor x = zeros(ShardSpec(DeviceMesh(world, {-1}, on_backend()), {4}, {Shard(0)}));
    const auto noise = [&](const std::optional<Generator>& generator) {
      return local_map(
          [&](const std::vector<ShardTensor>& in) {
            return uniform(in[0].spec(), {.generator = generator});
          },
          {x});
    };
    EXPECT_ERROR(noise(std::nullopt), "uniform", "local_map", "outside");
    const Values values = values_in(noise(Generator(world.rank())));
    EXPECT(values[0] != values[2]);
  });
}

TEST_CASE("on a GPU, backward uses the values that borrowed memory had", "[gpu]") {
  if (!has_gpu()) return;
  on_ranks({1}, [](World& world) {
    const DeviceMesh mesh(world, {-1}, on_backend());
    const ShardTensor w = full(ShardSpec(mesh, {2}, {Shard(0)}), 1.0).set_requires_grad();
    const Tensor owner = from_vector({2.0, 3.0}, {2}).to(mesh.device());
    const ShardTensor loss = sum(w * borrow(owner.data<double>(), {2}, {}, mesh.device()));
    owner.fill(9);
    loss.backward();
    EXPECT_EQ(values_in(w.grad()), (Values{2, 3}));
  });
}

}  // namespace
}  // namespace shardtensor::test
