// The expected layouts follow from the solver's cost rule. On an axis of n ranks, an operand of E
// elements costs:
//
//   nothing   if it stays as it is, or is replicated now;
//   E / n     from one sharded dimension to another;
//   E         from Shard to Replicate, or from Partial to Shard;
//   2 E       from Partial to Replicate, or just E if that is at most 8,192.
//
// A Partial output costs its own size. Ties go to the earliest input's sharding, then to keeping a
// sum pending, then to replicating.

#include "shardtensor/planner/sharding/solver.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "shardtensor/planner/sharding/dim_choice.h"
#include "tests/support/catch.h"

namespace shardtensor::test {
namespace {

using internal::BoundRule;
using internal::Layout;
using internal::MeshTopology;
using Lengths = std::vector<int64_t>;

// Makes a layout from placements in short form, such as "S0,R".
Layout on_grid(const Shape& grid, const Shape& shape, const std::string& text,
               const Cuts& cuts = {}) {
  std::vector<Placement> placements;
  for (const auto word : absl::StrSplit(text, ','))
    placements.push_back(internal::parse_placement(std::string(word)));
  return {"test", MeshTopology(grid), shape, placements, cuts};
}

Layout on_4(const Shape& shape, const std::string& text, const Cuts& cuts = {}) {
  return on_grid({4}, shape, text, cuts);
}

Layout on_2x2(const Shape& shape, const std::string& text, const Cuts& cuts = {}) {
  return on_grid({2, 2}, shape, text, cuts);
}

std::string short_form(const Layout& layout) {
  return absl::StrJoin(layout.placements(), ",", [](std::string* out, Placement placement) {
    if (placement.is_shard()) *out += "S" + std::to_string(placement.dim());
    if (placement.is_replicate()) *out += "R";
    if (placement.is_partial())
      *out += placement == Partial() ? "P" : "P(" + to_string(placement.op()) + ")";
  });
}

std::vector<const Layout*> pointers_to(const std::vector<Layout>& layouts) {
  std::vector<const Layout*> pointers;
  pointers.reserve(layouts.size());
  for (const Layout& layout : layouts) pointers.push_back(&layout);
  return pointers;
}

// Returns the layouts that the solver chooses: those of the inputs, and then that of the output.
std::vector<Layout> solve(const ShardingRule& rule, const std::vector<Layout>& inputs) {
  const std::vector<const Layout*> pointers = pointers_to(inputs);
  const BoundRule bound(rule, pointers);
  REQUIRE(bound.problem.value_or("").empty());
  const internal::Solver solver(bound, pointers);
  std::vector<Layout> chosen;
  chosen.reserve(inputs.size() + 1);
  for (int index = 0; index < std::ssize(inputs); ++index)
    chosen.push_back(solver.input("test", index));
  chosen.push_back(solver.output("test"));
  return chosen;
}

// Returns the chosen placements, as in "S0 R -> S0".
std::string solved(const ShardingRule& rule, const std::vector<Layout>& inputs) {
  const std::vector<Layout> chosen = solve(rule, inputs);
  std::string text;
  for (size_t index = 0; index < inputs.size(); ++index) text += short_form(chosen[index]) + " ";
  return text + "-> " + short_form(chosen.back());
}

std::string problem_of(const ShardingRule& rule, const std::vector<Shape>& shapes) {
  std::vector<Layout> inputs;
  inputs.reserve(shapes.size());
  for (const Shape& shape : shapes) inputs.push_back(on_4(shape, "R"));
  return BoundRule(rule, pointers_to(inputs)).problem.value_or("none");
}

ShardingRule unary_rule() { return {{"..."}, "..."}; }
ShardingRule binary_rule() { return {{"...", "..."}, "..."}; }
ShardingRule matmul_rule() { return ShardingRule({"...mk", "...kn"}, "...mn").reduces('k'); }

TEST_CASE("a replicated operand is cut to match a sharded one") {
  CHECK(solved(binary_rule(), {on_4({8, 8}, "R"), on_4({8, 8}, "R")}) == "R R -> R");
  CHECK(solved(binary_rule(), {on_4({8, 8}, "S0"), on_4({8, 8}, "R")}) == "S0 S0 -> S0");
  CHECK(solved(binary_rule(), {on_4({8, 8}, "R"), on_4({8, 8}, "S1")}) == "S1 S1 -> S1");
  CHECK(solved(binary_rule(), {on_4({0, 8}, "R"), on_4({0, 8}, "S1")}) == "S1 S1 -> S1");
}

TEST_CASE("of operands that are sharded differently, the fewest move, and the first wins a tie") {
  const Layout rows = on_4({8, 8}, "S0");
  const Layout columns = on_4({8, 8}, "S1");
  CHECK(solved(binary_rule(), {rows, columns}) == "S0 S0 -> S0");
  CHECK(solved(binary_rule(), {columns, rows}) == "S1 S1 -> S1");
  CHECK(solved({{"...", "...", "..."}, "..."}, {rows, columns, columns}) == "S1 S1 S1 -> S1");
}

TEST_CASE("broadcasting aligns dimensions from the right, and never cuts a repeated one") {
  CHECK(solved(binary_rule(), {on_4({8, 8}, "S1"), on_4({8}, "R")}) == "S1 S0 -> S1");
  CHECK(solved(binary_rule(), {on_4({8, 8}, "S0"), on_4({}, "R")}) == "S0 R -> S0");
  CHECK(solved(binary_rule(), {on_4({1, 8}, "S0"), on_4({8, 8}, "S0")}) == "R S0 -> S0");
  // Gathering the row costs 8. Turning the matrix costs 64 / 4, and then 16 / 4.
  CHECK(solved(binary_rule(), {on_4({8, 8}, "S0"), on_4({8}, "S0")}) == "S0 R -> S0");
  CHECK(solved(binary_rule(), {on_4({2, 8}, "S0"), on_4({8}, "S0")}) == "S1 S0 -> S1");
  // Gathering the column costs 8, and gathering the row 16.
  const std::vector<Layout> outer = {on_4({8, 1}, "S0"), on_4({1, 16}, "S1")};
  CHECK(solve(binary_rule(), outer) ==
        std::vector{on_4({8, 1}, "R"), outer[1], on_4({8, 16}, "S1")});
}

TEST_CASE("a Partial operand is reduced to replicas if it is small, and to shards if large") {
  CHECK(solved(unary_rule(), {on_4({8192}, "P")}) == "R -> R");
  CHECK(solved(unary_rule(), {on_4({8193}, "P")}) == "S0 -> S0");
  CHECK(solved(unary_rule(), {on_4({}, "P")}) == "R -> R");
  CHECK(solved(binary_rule(), {on_4({8, 8}, "P"), on_4({8, 8}, "S1")}) == "S1 S1 -> S1");
  // The size that counts is that of one line of ranks, which the other axis halves.
  CHECK(solved(unary_rule(), {on_2x2({128, 128}, "S0,P")}) == "S0,R -> S0,R");
  CHECK(solved(unary_rule(), {on_2x2({128, 256}, "S0,P")}) == "S0,S1 -> S0,S1");
}

TEST_CASE("a linear operator keeps a sum pending unless that makes it larger") {
  const Layout sum = on_4({8, 8}, "P");
  const Layout replica = on_4({8, 8}, "R");
  const ShardingRule add = binary_rule().linear_in_all();
  CHECK(solved(add, {sum, sum}) == "P P -> P");
  CHECK(solved(add, {sum, replica}) == "R R -> R");
  CHECK(solved(add, {on_4({8}, "P(max)"), on_4({8}, "P(max)")}) == "R R -> R");

  const ShardingRule multiply = binary_rule().linear_in_one_of({0, 1});
  CHECK(solved(multiply, {replica, sum}) == "R P -> P");
  CHECK(solved(multiply, {sum, sum}) == "P R -> P");
  // Reducing the row costs 8, and a pending result would cost 64.
  CHECK(solved(multiply, {on_4({8}, "P"), replica}) == "R R -> R");
  CHECK(solved(binary_rule().linear_in_one_of({0}), {replica, sum}) == "R R -> R");

  // A sum does not commute with the operator's own maximum.
  const auto row_max = ShardingRule({"ij"}, "i").reduces('j', ReduceOp::kMax).linear_in_all();
  CHECK(solved(row_max, {sum}) == "R -> R");
}

TEST_CASE("cutting a reduced letter leaves a Partial result, if that is the smaller thing") {
  // The result has 64 elements against the operands' 1,024, and then 4,096 against 512.
  CHECK(solved(matmul_rule(), {on_4({8, 64}, "S1"), on_4({64, 8}, "S0")}) == "S1 S0 -> P");
  CHECK(solved(matmul_rule(), {on_4({64, 4}, "S1"), on_4({4, 64}, "S0")}) == "R R -> R");
  CHECK(solved(ShardingRule({"ij"}, "i").reduces('j', ReduceOp::kMax), {on_4({8, 8}, "S1")}) ==
        "S1 -> P(max)");
}

TEST_CASE("a product of rows and columns gathers the smaller operand") {
  CHECK(solved(matmul_rule(), {on_4({64, 8}, "S0"), on_4({8, 16}, "S1")}) == "S0 R -> S0");
  CHECK(solved(matmul_rule(), {on_4({16, 8}, "S0"), on_4({8, 64}, "S1")}) == "R S1 -> S1");
  CHECK(solved(matmul_rule(), {on_4({4, 8, 8}, "S0"), on_4({8, 8}, "R")}) == "S0 R -> S0");
}

TEST_CASE("a letter that has to stay whole hands its axis to another") {
  const ShardingRule along_rows = ShardingRule({"ij"}, "ij").keeps_whole('j');
  CHECK(solved(along_rows, {on_4({8, 8}, "S0")}) == "S0 -> S0");
  CHECK(solved(along_rows, {on_4({8, 8}, "S1")}) == "S0 -> S0");
  CHECK(solved(along_rows, {on_4({1, 8}, "S1")}) == "R -> R");
  // A letter is also whole if the output lacks it, if it is repeated, or if no input has it.
  CHECK(solved({{"ij"}, "i"}, {on_4({8, 8}, "S1")}) == "S0 -> S0");
  CHECK(solved({{"ii"}, "i"}, {on_4({8, 8}, "S0")}) == "R -> R");
  CHECK(solve(ShardingRule({"i"}, "j").with_extent('j', 12), {on_4({8}, "S0")}).back() ==
        on_4({12}, "R"));
}

TEST_CASE("an axis moves to the first letter that splits evenly, or else to the longest") {
  const ShardingRule rule = ShardingRule({"ijk"}, "ijk").keeps_whole('k');
  CHECK(solved(rule, {on_4({4, 64, 4}, "S2")}) == "S0 -> S0");
  CHECK(solved(rule, {on_4({31, 8, 4}, "S2")}) == "S1 -> S1");
  CHECK(solved(rule, {on_4({33, 8, 4}, "S2")}) == "S0 -> S0");
  CHECK(solved(rule, {on_4({3, 7, 4}, "S2")}) == "S1 -> S1");
  // It avoids a letter that an earlier or a later axis cuts, unless there is no other.
  CHECK(solved(rule, {on_2x2({8, 8, 8}, "S0,S2")}) == "S0,S1 -> S0,S1");
  CHECK(solved(rule, {on_2x2({8, 8, 8}, "S2,S0")}) == "S1,S0 -> S1,S0");
  CHECK(solved(rule, {on_2x2({8, 1, 8}, "S0,S2")}) == "S0,S0 -> S0,S0");
  CHECK(solved(rule, {on_2x2({2, 1, 8}, "S0,S2")}) == "S0,R -> S0,R");
}

TEST_CASE("a dimension is chosen for sharding only if it has several indices") {
  const auto choose = [](const std::vector<internal::DimCandidate>& candidates) {
    return internal::choose_dim_to_shard(candidates, 4).value_or(-1);
  };
  CHECK(choose({}) == -1);
  CHECK(choose({{5, 0, 1}, {6, 1, 1}}) == -1);
  CHECK(choose({{5, 1, 1}, {6, 2, 4}}) == 6);
  CHECK(choose({{5, 6, 2}, {6, 3, 1}}) == 5);
}

TEST_CASE("uneven cuts come from the largest operand that has them") {
  const Layout uneven = on_4({10}, "S0", {{1, 4, 0, 5}});
  const Layout even = on_4({10}, "S0");
  CHECK(solve(binary_rule(), {on_4({10}, "R"), uneven}) == std::vector(3, uneven));
  CHECK(solve(binary_rule(), {uneven, even}) == std::vector(3, uneven));
  CHECK(solve(binary_rule(), {even, uneven}) == std::vector(3, even));
  const Layout matrix = on_4({3, 10}, "S1", {{}, {0, 0, 9, 1}});
  CHECK(solve(binary_rule(), {uneven, matrix}) ==
        std::vector{on_4({10}, "S0", {{0, 0, 9, 1}}), matrix, matrix});
  // A letter that no input cuts gets the default cuts.
  const Layout columns = on_4({10, 10}, "S1", {{}, {1, 4, 0, 5}});
  CHECK(solve({{"ij"}, "i"}, {columns}).back().piece_lengths(0) == Lengths{3, 3, 3, 1});
}

TEST_CASE("a second axis on one dimension subdivides the cuts of the first") {
  const Layout outer = on_2x2({10}, "S0,R", {{7, 3}});
  const Layout inner = on_2x2({10}, "R,S0", {{1, 9}});
  const Layout nested = on_2x2({10}, "S0,S0", {{4, 3, 2, 1}});
  CHECK(solve(binary_rule(), {inner, outer}) == std::vector(3, nested));
  CHECK(internal::lies_within(outer, nested));
  CHECK(!internal::lies_within(inner, nested));
  CHECK(!internal::lies_within(nested, outer));
  CHECK(!internal::lies_within(outer, on_2x2({10}, "S0,S0")));
  CHECK(!internal::lies_within(on_2x2({10}, "S0,P", {{7, 3}}), nested));
}

TEST_CASE("each axis of a 2-D mesh makes its own choice") {
  CHECK(solved(binary_rule(), {on_2x2({8, 8}, "S0,R"), on_2x2({8, 8}, "R,S1")}) ==
        "S0,S1 S0,S1 -> S0,S1");
  CHECK(solved(matmul_rule(), {on_2x2({64, 64}, "S0,R"), on_2x2({64, 64}, "R,S1")}) ==
        "S0,R R,S1 -> S0,S1");
  // On the second axis the pending result costs 2,048, and gathering both operands 6,144.
  CHECK(solved(matmul_rule(), {on_2x2({64, 64}, "S0,S1"), on_2x2({64, 64}, "R,S0")}) ==
        "S0,S1 R,S0 -> S0,P");
}

TEST_CASE("one rank gets the placements that two would") {
  for (const int ranks : {1, 2}) {
    // Turning the matrix costs 64 / 2, and gathering it 64.
    CHECK(solved({{"ij"}, "i"}, {on_grid({ranks}, {8, 8}, "S1")}) == "S0 -> S0");
  }
}

TEST_CASE("shapes that do not fit a rule are named") {
  CHECK(problem_of(matmul_rule(), {{5, 2, 3}, {3, 4}}) == "none");
  CHECK(problem_of(matmul_rule(), {{2, 3}}) == "its rule is for 2 inputs, not 1");
  CHECK(problem_of(matmul_rule(), {{2, 3}, {3}}) ==
        "input 1 does not have the dimensions \"...kn\"");
  CHECK(problem_of({{"i"}, "i"}, {{2, 3}}) == "input 0 does not have the dimensions \"i\"");
  CHECK(problem_of(matmul_rule(), {{2, 3}, {1, 4}}) == "the extents 3 and 1 have to be equal");
  CHECK(problem_of(binary_rule(), {{2, 3}, {4}}) == "the extents 3 and 4 do not broadcast");
}

TEST_CASE("a rule that is wrong in itself says how") {
  const auto problem = [](const ShardingRule& rule) { return problem_of(rule, {{2, 3}}); };
  CHECK(problem({{"i."}, "i"}) == "its rule has a stray dot in \"i.\"");
  CHECK(problem({{"ij"}, "ik"}) == "its rule gives 'k' no extent");
  CHECK(problem(ShardingRule({"ij"}, "").reduces('i').reduces('j', ReduceOp::kMax)) ==
        "its rule has two kinds of reduction");
  CHECK(problem(ShardingRule({"ij"}, "i").reduces('i')) ==
        "its rule reduces 'i', which is not a letter of the inputs alone");
  CHECK(problem(ShardingRule({"ij"}, "i").reduces('z')) ==
        "its rule reduces 'z', which is not a letter of the inputs alone");
  CHECK(problem(unary_rule().linear_in_one_of({1})) ==
        "its rule is linear in input 1, which it lacks");
}

// A random rule and mesh. It keeps its own account of the rule, which does not use `BoundRule`.
struct RandomRule {
  explicit RandomRule(unsigned seed) : random(seed) {
    for (int axes = 1 + below(3); axes > 0; --axes) grid.push_back(1 + below(3));
    std::string letters = "abcd";
    for (const char letter : letters) extents[letter] = Lengths{0, 1, 2, 5, 12, 97, 200}[below(7)];
    inputs.resize(1 + below(3));
    for (std::string& input : inputs) {
      std::ranges::shuffle(letters, random);
      input = letters.substr(0, below(4));
    }
    std::ranges::shuffle(letters, random);
    for (const char letter : letters) {
      if (absl::StrJoin(inputs, "").find(letter) == std::string::npos) continue;
      if (below(3) != 0) {
        output += letter;
      } else if (below(2) == 0) {
        reduced.insert(letter);
      }
      if (below(5) == 0) whole.insert(letter);
    }
    is_multilinear = below(2) == 0;
  }

  int below(size_t limit) { return static_cast<int>(random() % limit); }

  ShardingRule rule() const {
    ShardingRule made(inputs, output);
    for (const char letter : reduced) made.reduces(letter);
    for (const char letter : whole) made.keeps_whole(letter);
    std::vector<int> linear;
    for (int input = 0; is_multilinear && input < std::ssize(inputs); ++input)
      linear.push_back(input);
    return made.linear_in_one_of(linear);
  }

  Shape shape_of(const std::string& letters) const {
    Shape shape;
    for (const char letter : letters) shape.push_back(extents.at(letter));
    return shape;
  }

  // Returns random lengths, some of them 0, that add up to the letter's extent.
  Lengths random_lengths(char letter, int64_t pieces) {
    Lengths lengths(pieces);
    int64_t left = extents.at(letter);
    for (int64_t& length : lengths) {
      length = below(left + 1);
      left -= length;
    }
    lengths.back() += left;
    return lengths;
  }

  Layout random_layout(const std::string& letters) {
    std::vector<Placement> placements;
    Lengths pieces(letters.size(), 1);
    for (const int64_t ranks : grid) {
      const int pick = below(letters.size() + 2) - 2;
      placements.push_back(pick >= 0 ? Shard(pick) : pick == -1 ? Replicate() : Partial());
      if (pick >= 0) pieces[pick] *= ranks;
    }
    std::vector<Lengths> cuts;
    cuts.reserve(letters.size());
    for (size_t dim = 0; dim < letters.size(); ++dim)
      cuts.push_back(random_lengths(letters[dim], pieces[dim]));
    return {"test", MeshTopology(grid), shape_of(letters), placements, cuts};
  }

  std::mt19937 random;
  Shape grid;
  std::map<char, int64_t> extents;
  std::vector<std::string> inputs;
  std::string output;
  std::set<char> reduced;
  std::set<char> whole;
  bool is_multilinear = false;
};

// Returns the placement that a tensor with these `letters` has on an axis that cuts `letter`.
Placement placement_cutting(const std::string& letters, char letter) {
  const size_t dim = letters.find(letter);
  return dim == std::string::npos ? Replicate() : Shard(static_cast<int>(dim));
}

// Checks that one axis cuts one letter everywhere, or carries one pending sum, or replicates.
void check_axis_obeys(const RandomRule& rule, const std::vector<Layout>& given,
                      const std::vector<Layout>& chosen, int axis) {
  char letter = '-';
  int pending_sums = 0;
  for (size_t input = 0; input < given.size(); ++input) {
    const Placement placement = chosen[input].placements()[axis];
    if (placement.is_shard()) letter = rule.inputs[input][placement.dim()];
    if (!placement.is_partial()) continue;
    ++pending_sums;
    CHECK(given[input].placements()[axis] == placement);
  }
  const Placement result = chosen.back().placements()[axis];
  if (pending_sums > 0) {
    CHECK((rule.is_multilinear && pending_sums == 1 && letter == '-' && result == Partial()));
    return;
  }
  CHECK(!rule.whole.contains(letter));
  for (size_t input = 0; input < given.size(); ++input)
    CHECK(chosen[input].placements()[axis] == placement_cutting(rule.inputs[input], letter));
  CHECK(result ==
        (rule.reduced.contains(letter) ? Partial() : placement_cutting(rule.output, letter)));
  CHECK(result.is_replicate() == (letter == '-'));
}

TEST_CASE("the layouts chosen for random operands obey the rule") {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    RandomRule rule(seed);
    std::vector<Layout> given;
    given.reserve(rule.inputs.size());
    for (const std::string& letters : rule.inputs) given.push_back(rule.random_layout(letters));
    const std::vector<Layout> chosen = solve(rule.rule(), given);
    for (int axis = 0; axis < rule.grid.size(); ++axis) check_axis_obeys(rule, given, chosen, axis);

    std::map<char, Lengths> cuts;
    for (size_t tensor = 0; tensor < chosen.size(); ++tensor) {
      const std::string& letters = tensor < given.size() ? rule.inputs[tensor] : rule.output;
      REQUIRE(chosen[tensor].shape() == rule.shape_of(letters));
      for (int dim = 0; dim < std::ssize(letters); ++dim) {
        const Lengths lengths = chosen[tensor].piece_lengths(dim);
        CHECK(cuts.try_emplace(letters[dim], lengths).first->second == lengths);
      }
    }
  }
}

// The axes cut only letters of the output, since gathering can be cheaper than a Partial result.
TEST_CASE("random operands that already agree are not moved") {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    RandomRule rule(seed);
    std::string choices = "-" + rule.output;
    std::erase_if(choices, [&](char letter) { return rule.whole.contains(letter); });
    std::string letter_by_axis;
    for (int axis = 0; axis < rule.grid.size(); ++axis)
      letter_by_axis += choices[rule.below(choices.size())];
    std::map<char, Lengths> lengths;
    for (const auto& [letter, extent] : rule.extents) {
      int64_t pieces = 1;
      for (int axis = 0; axis < rule.grid.size(); ++axis)
        pieces *= letter_by_axis[axis] == letter ? rule.grid[axis] : 1;
      lengths[letter] = rule.random_lengths(letter, pieces);
    }
    const auto agreeing = [&](const std::string& letters) {
      std::vector<Placement> placements;
      for (const char letter : letter_by_axis)
        placements.push_back(placement_cutting(letters, letter));
      std::vector<Lengths> cuts;
      for (const char letter : letters) cuts.push_back(lengths[letter]);
      return Layout("test", MeshTopology(rule.grid), rule.shape_of(letters), placements, cuts);
    };
    std::vector<Layout> given;
    given.reserve(rule.inputs.size());
    for (const std::string& letters : rule.inputs) given.push_back(agreeing(letters));
    std::vector<Layout> expected = given;
    expected.push_back(agreeing(rule.output));
    CHECK(solve(rule.rule(), given) == expected);
  }
}

}  // namespace
}  // namespace shardtensor::test
