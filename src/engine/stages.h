#pragma once

#include "ir/graph.h"

namespace kiln::engine {

/// A straight piece of a graph, and the branch, loop or size from the data that follows it. Values pass between
/// stages in numbered slots, of which the first hold the graph's inputs.
struct Stage {
  /// Has no control nodes. Only the last stage's has the outputs, and writes state and inputs.
  Graph graph;
  /// The slot of each of its inputs, and of each output unless it is the last stage.
  std::vector<int> takes;
  std::vector<int> gives;
  /// The nodes for the results of the one branch, loop or measure, and their slots.
  std::vector<Node> controls;
  std::vector<int> results;
  /// The slots of their operands; -1 for a constant that the subgraphs have absorbed.
  std::vector<int> operands;
  /// Their subgraphs, with those constants inside where they can be folded and packed.
  std::vector<std::pair<Subgraph, Graph>> subgraphs;
  /// The slots that no later stage reads.
  std::vector<int> spent;
};

struct Stages {
  std::vector<Stage> list;
  int slots = 0;
};

Stages split_into_stages(const Graph& graph);

}  // namespace kiln::engine
