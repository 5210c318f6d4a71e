#pragma once

#include "ir/rewrite.h"

// Branches, loops, and sizes that depend on the data. A branch or loop has one node for each of its results, alike
// but for `of`. Its subgraphs share the method's symbols, and have no state and no guards.
namespace kiln {

/// Whether the node stops a graph from being planned as one piece.
inline bool is_control(Op op) { return has_trait(op, Trait::Control); }

/// Whether the node matters though nothing reads it: it gives a symbol its value, or may refuse the call.
inline bool must_run(const Node& node) { return node.op == Op::Measure || node.attributes.flag("kept"); }

/// Whether two nodes are results of one branch or loop.
bool are_siblings(const Node& a, const Node& b);

/// The symbols that a node's type and attributes mention, its subgraphs apart.
std::vector<int> symbols_of(const Node& node);
bool depends_on_data(const Graph& graph, const Dim& size);

/// A symbol with no value yet. Its name is changed if it is taken.
Dim declare_data_symbol(Graph& graph, Symbol symbol);
/// A new symbol that has the value of the one-element `number` from here on.
Dim measure(Value number, Symbol symbol);
/// Refuses the call with `complaint` unless `truth` holds everywhere.
void require_true(Value truth, const std::string& complaint);

/// Copies `subgraph` into `graph`, each node through `rule` if there is one, and returns its outputs there.
std::vector<Value> inline_subgraph(const Graph& subgraph, Graph& graph, std::span<const Value> inputs,
                                   const RewriteRule& rule = {});

/// An empty graph over the symbols of `outer`, with an input like each of `operands`.
Graph start_subgraph(const Graph& outer, std::span<const Value> operands);
std::vector<Value> inputs_of(Graph& graph);
/// Also tells `outer` of the symbols that the subgraph declared.
Subgraph finish_subgraph(Graph& subgraph, std::span<const Value> outputs, Graph& outer);

/// The first `carried` operands are replaced by the body's first outputs while the test holds. The results are their
/// last values, and then each other output of the body stacked along a new first axis of `rounds`.
std::vector<Value> add_loop(std::span<const Value> operands, int64_t carried, const Subgraph& test,
                            const Subgraph& body, const Dim& rounds = 0);

/// Is given the round's number and the operands, and returns the new carried values and then those to stack.
using LoopStep = std::function<std::vector<Value>(Value round, std::span<const Value> operands)>;

/// A loop of exactly `rounds` rounds, with results as above. `step` works in a subgraph, and may use only what it is
/// given.
std::vector<Value> repeat(const Dim& rounds, std::vector<Value> operands, int64_t carried, const LoopStep& step);

}  // namespace kiln
