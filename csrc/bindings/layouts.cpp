// The two kinds of layout, and their parameters.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include <bit>
#include <map>

#include "../code.h"
#include "arrays.h"

namespace rondel {
namespace {

CellLayout make_layout(const std::string& cell, Index input, Index hidden, Index projection,
                       bool normed) {
  static const std::map<std::string, Cell> cells = {{"rnn_tanh", Cell::rnn_tanh},
                                                    {"rnn_relu", Cell::rnn_relu},
                                                    {"lstm", Cell::lstm},
                                                    {"gru", Cell::gru},
                                                    {"gru_cho", Cell::gru_cho}};
  require(cells.contains(cell), "unknown cell");
  require(input > 0 && hidden > 0 && projection >= 0, "sizes must be positive");
  require(projection == 0 || cell == "lstm", "only an LSTM has a projection");
  require(!normed || cell != "gru_cho", "Cho's GRU has no layer norm");
  return CellLayout(cells.at(cell), input, hidden, projection, normed);
}

Index count_names(std::string_view names) { return 1 + std::ranges::count(names, ' '); }

// Only the biases may be left out.
std::vector<float*> cell_parameters(const CellLayout& l, std::string_view names, const Given& given,
                                    Index first, bool gradients) {
  const auto get = [&](const char* name, bool needed,
                       std::initializer_list<Index> shape) -> float* {
    if (const auto at = names.find(name); at != names.npos) {
      const Index place = first + count_names(names.substr(0, at)) - 1;
      if (given[place]) return checked(*given[place], name, shape);
    }
    if (needed && !gradients) require(false, (name + std::string(" is missing")).c_str());
    return nullptr;
  };
  const Index rows = l.gates * l.hidden;
  const bool normed_c = l.normed && l.cell == Cell::lstm;
  return {get("weight_ih", true, {rows, l.input}),
          get("weight_hh", true, {rows, l.output}),
          get("bias_ih", false, {rows}),
          get("bias_hh", false, {rows}),
          get("weight_hr", l.projected, {l.output, l.hidden}),
          get("norm_ih", l.normed, {rows}),
          get("norm_hh", l.normed, {rows}),
          get("norm_c", normed_c, {l.hidden}),
          get("norm_c_bias", normed_c, {l.hidden})};
}

// These read the named tuples of rondel/backends/cpu/code.py.
template <class T>
T field(nb::handle tuple, const char* name) {
  return nb::cast<T>(tuple.attr(name));
}

template <class Read>
auto each(nb::handle list, const Read& read) {
  std::vector<decltype(read(list))> items;
  for (nb::handle item : list) items.push_back(read(item));
  return items;
}

// A tuple of integers, as a struct of as many.
template <class Struct>
Struct plain(nb::handle tuple) {
  return std::bit_cast<Struct>(nb::cast<std::array<Index, sizeof(Struct) / sizeof(Index)>>(tuple));
}

Instruction read_instruction(nb::handle given) {
  const auto from = each(given.attr("operands"), plain<Operand>);
  require(from.size() <= 3, "an instruction has at most three operands");
  Instruction made{op_named(field<std::string>(given, "op")),
                   field<Index>(given, "width"),
                   plain<Operand>(given.attr("to")),
                   {},
                   std::ssize(from),
                   field<std::vector<Index>>(given, "numbers")};
  std::ranges::copy(from, made.from);
  return made;
}

Routine read_routine(nb::handle given) {
  Routine made;
  for (int phase = 0; phase < kPhases; ++phase)
    made.phases[phase] = each(given.attr("phases")[phase], read_instruction);
  made.matrices = each(given.attr("matrices"), [](nb::handle matrix) {
    return BlockMatrix{field<Index>(matrix, "rows"), field<Index>(matrix, "columns"),
                       each(matrix.attr("blocks"), plain<Block>)};
  });
  std::ranges::copy(field<std::array<Index, kSpaces>>(given, "sizes"), made.sizes);
  made.block = field<Index>(given, "block");
  made.carried = each(given.attr("carried"), plain<Part>);
  made.restart = field<Index>(given, "restart");
  return made;
}

Code read_code(nb::handle given) {
  using Sizes = std::vector<Index>;
  const auto weight_gradient = [](nb::handle own) {
    return WeightGradient{plain<Block>(own.attr("block")), plain<Operand>(own.attr("operand")),
                          plain<Operand>(own.attr("d_result"))};
  };
  return Code(field<Sizes>(given, "inputs"), field<Sizes>(given, "outputs"),
              field<Sizes>(given, "parameters"), field<Index>(given, "state"),
              read_routine(given.attr("forward")), read_routine(given.attr("backward")),
              each(given.attr("weight_gradients"), weight_gradient),
              each(given.attr("vector_gradients"), plain<VectorGradient>));
}

}  // namespace

Index count_parameters(const Layout& layout, std::string_view names) {
  return layout.cell == Cell::program ? layout.parameters.size() : count_names(names);
}

Index count_directions(const Layout& layout, std::string_view names, const Given& parameters) {
  const Index each = count_parameters(layout, names);
  const Index directions = layout.cell == Cell::program ? 1 : parameters.size() / each;
  require(directions == 1 || directions == 2, "expected one or two directions");
  require(std::ssize(parameters) == directions * each, "expected whole sets of parameters");
  return directions;
}

std::vector<float*> read_parameters(const Layout& layout, std::string_view names,
                                    const Given& given, Index first, bool gradients) {
  require(first + count_parameters(layout, names) <= std::ssize(given),
          "expected whole sets of parameters");
  if (layout.cell != Cell::program)
    return cell_parameters(static_cast<const CellLayout&>(layout), names, given, first, gradients);
  std::vector<float*> found;
  for (const Index size : layout.parameters) {
    const auto& array = given[first++];
    require(array ? static_cast<Index>(array->size()) == size : gradients,
            "a parameter has the wrong size");
    found.push_back(array ? array->data() : nullptr);
  }
  return found;
}

void bind_layouts(nb::module_& m) {
  nb::class_<Layout>(m, "Layout").def_ro("state", &Layout::state).def_ro("record", &Layout::record);
  nb::class_<CellLayout, Layout>(m, "CellLayout")
      .def(nb::new_(&make_layout), "cell"_a, "input"_a, "hidden"_a, "projection"_a, "normed"_a);
  nb::class_<Code, Layout>(m, "Code").def(nb::new_(&read_code), "code"_a);
}

}  // namespace rondel
