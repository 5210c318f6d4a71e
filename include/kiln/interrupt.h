#pragma once

namespace kiln {

/// Thrown out of work that was asked to stop. Like an Error it leaves state and files as they were, but it is no
/// std::exception, so that nothing takes it for a refusal and carries on.
struct Interrupted {};

/// Long work asks `should_stop` about ten times a second, on the thread that started it. A call that has begun to
/// change state runs to its end. One function serves the whole process, and null removes it.
void set_interrupt_check(bool (*should_stop)());

}  // namespace kiln
