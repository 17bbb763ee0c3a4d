#pragma once

// Names that the public classes hold or befriend. None is for users, and any may change.

namespace lockstep::detail {

struct Access;
class Buffer;
class ContextState;
class PlannedSave;
struct ReportSource;
class Runtime;
struct StepResult;

}  // namespace lockstep::detail
