// This file draws statements that shift, pad, rearrange and join values.

#include <algorithm>

#include "tests/shardtensor/compile/program_builder.h"

namespace shardtensor::test::programs {

int ProgramBuilder::sliced(int x, int dim, int64_t start, int64_t stop, int64_t step) {
  return emit(
      "slice($, " + to_string(dim) + ", " + to_string(start) + ", " + to_string(stop) + ", " +
          to_string(step) + ")",
      {{x}}, [=](In in) { return slice(tensor_at(in), dim, start, stop, step); }, Effect::kView);
}

int ProgramBuilder::narrowed(int x, int dim, int64_t extent) {
  const int64_t available = shape_of(x)[dim];
  if (extent == 0) return sliced(x, dim, available / 2, available / 2);
  int64_t step = random_.between(1, 3);
  while (step > 1 && (extent - 1) * step >= available) --step;
  const int64_t span = (extent - 1) * step + 1;
  const int64_t start = pick_below(available - span + 1);
  return sliced(x, dim, start, start + span, step);
}

int ProgramBuilder::padded(int x, const std::vector<Sides<int64_t>>& widths) {
  const int constant = random_.between(0, 1);
  const auto named = random_.pick<std::pair<std::string, Edge>>(
      {{"Constant(" + to_string(constant) + ")", Constant(constant)},
       {"Periodic()", Periodic()},
       {"Reflect()", Reflect()},
       {"ReplicateEdge()", ReplicateEdge()}});
  std::string text;
  for (const Sides<int64_t>& width : widths)
    text += "{" + to_string(width.before) + ", " + to_string(width.after) + "}";
  return emit("pad($, {" + text + "}, " + named.first + ")", {{x}},
              [widths, edge = named.second](In in) { return pad(tensor_at(in), widths, edge); });
}

int ProgramBuilder::selected(int x, int dim) {
  const int64_t row = pick_below(shape_of(x)[dim]);
  return emit("select($, " + to_string(dim) + ", " + to_string(row) + ")", {{x}},
              [=](In in) { return select(tensor_at(in), dim, row); });
}

int ProgramBuilder::rolled(int x, const std::vector<int>& dims) {
  Shape shifts;
  for (const int dim : dims) {
    const int reach = random_.chance(80) ? 2 : static_cast<int>(2 * shape_of(x)[dim]);
    shifts.push_back(random_.between(-reach, reach));
  }
  return emit("roll($, " + to_string(shifts) + ", " + text_of(dims) + ")", {{x}},
              [=](In in) { return roll(tensor_at(in), shifts, dims); });
}

std::vector<Sides<int64_t>> ProgramBuilder::pick_widths(int x) {
  std::vector<Sides<int64_t>> widths(shape_of(x).size());
  const int most = random_.chance(85) ? 2 : 11;
  for (const int dim : pick_dims(x)) widths[dim] = {pick_below(most + 1), pick_below(most + 1)};
  return widths;
}

int ProgramBuilder::random_slice(int x) {
  const int dim = pick_dim(x);
  const int64_t extent = shape_of(x)[dim];
  if (random_.chance(3)) return narrowed(x, dim, 0);
  require(extent > 0);
  const int64_t kept =
      random_.chance(60) ? extent - random_.between(1, 3) : extent / random_.between(2, 3);
  return narrowed(x, dim, std::max<int64_t>(kept, 1));
}

int ProgramBuilder::flipped(int x) {
  const std::vector<int> dims = pick_dims(x);
  return emit("flip($, " + text_of(dims) + ")", {{x}},
              [=](In in) { return flip(tensor_at(in), dims); });
}

void ProgramBuilder::add_shift(int x) {
  const int kind = random_.between(0, 19);
  if (kind < 7) {
    rolled(x, pick_dims(x));
  } else if (kind < 12) {
    random_slice(x);
  } else if (kind < 16) {
    padded(x, pick_widths(x));
  } else if (kind < 19) {
    flipped(x);
  } else {
    const int shift = random_.between(-5, 5);
    emit("roll($, " + to_string(shift) + ")", {{x}},
         [=](In in) { return roll(tensor_at(in), shift); });
  }
}

void ProgramBuilder::add_stencil(int x) {
  const Shape shape = shape_of(x);
  const int dim = pick_dim(x);
  const int kind = random_.between(0, 2);
  const int source = kind == 2 ? padded(x, pick_widths(x)) : x;
  const auto neighbor = [&] {
    if (kind == 0) return rolled(x, {pick_dim(x)});
    if (kind == 2) return fitted(source, shape, /*is_strict=*/true);
    require(shape[dim] > 1);
    return narrowed(x, dim, shape[dim] - 1);
  };
  const int first = neighbor();
  const int second = neighbor();
  applied(random_.pick(kArithmetic), {first}, {second});
}

void ProgramBuilder::add_rearrangement(int x) {
  const int kind = random_.between(0, 6);
  const int dim = kind < 5 ? pick_dim(x) : random_.between(0, shape_of(x).size());
  const std::string at = ", " + to_string(dim);
  if (kind < 2) {
    const int other = pick_dim(x);
    emit(
        "transpose($" + at + ", " + to_string(other) + ")", {{x}},
        [=](In in) { return transpose(tensor_at(in), dim, other); }, Effect::kView);
  } else if (kind == 2) {
    selected(x, dim);
  } else if (kind == 3) {
    const int64_t cut = pick_below(shape_of(x)[dim]);
    const int part = cut == 0 ? 1 : random_.between(0, 1);
    emit("split($, {" + to_string(cut) + "}" + at + ")[" + to_string(part) + "]", {{x}},
         [=](In in) { return split(tensor_at(in), {cut}, dim)[part]; });
  } else if (kind == 4) {
    emit("squeeze($)", {{x}}, [](In in) { return squeeze(tensor_at(in)); }, Effect::kView);
  } else {
    const int wider = emit(
        "unsqueeze($" + at + ")", {{x}}, [=](In in) { return unsqueeze(tensor_at(in), dim); },
        Effect::kView);
    if (kind == 5) return;
    Shape shape = shape_of(wider);
    shape[dim] = random_.between(2, 3);
    emit("broadcast_to($, " + to_string(shape) + ")", {{wider}},
         [=](In in) { return broadcast_to(tensor_at(in), shape); });
  }
}

void ProgramBuilder::add_join(int x) {
  Shape shape = shape_of(x);
  const bool is_stack = random_.chance(25);
  const int dim = is_stack ? random_.between(0, shape.size()) : pick_dim(x);
  std::vector<Argument> parts;
  if (!is_stack && random_.chance(50)) {
    // These are the two pieces of a roll, or of an edge that is set apart.
    const int64_t cut = pick_below(shape[dim]);
    const int other = random_.chance(60) ? x : fitted(pick_value(), shape, /*is_strict=*/true);
    parts = {{sliced(x, dim, cut, shape[dim])}, {sliced(other, dim, 0, cut)}};
  } else {
    parts = {{x}};
    for (int more = random_.between(1, 2); more > 0; --more) {
      if (!is_stack) shape[dim] = pick_below(shape_of(x)[dim]) + 1;
      parts.push_back({fitted(pick_value(), shape, /*is_strict=*/true)});
    }
  }
  emit(std::string(is_stack ? "stack" : "concatenate") +
           (parts.size() == 2 ? "({$, $}, " : "({$, $, $}, ") + to_string(dim) + ")",
       prepared(parts, std::vector(parts.size(), kAnyComplex)),
       [=](In in) { return is_stack ? stack(in, dim) : concatenate(in, dim); });
}

}  // namespace shardtensor::test::programs
