"""Faults for the Python package: what each is, where it goes, and which tests should see it."""

from typing import NamedTuple


class Fault(NamedTuple):
    what: str
    layer: str
    path: str
    original: str  # It must occur once. Any white space matches any other.
    faulty: str


# fmt: off
PACKAGE_FAULTS = [
    Fault("held gradients do not follow the scale", "oracle", "_held.py",
          "self.rescale(gradients, UPDATE)", "pass"),
    Fault("a new optimizer's gradients are taken to be at the present scale", "oracle",
          "_held.py", "if self._may_have_moved:", "if False:"),
    Fault("unclaimed gradients are not looked for", "oracle", "_held.py",
          "SEARCHED_UPDATES = 16", "SEARCHED_UPDATES = 0"),
    Fault("a backward pass adds to unscaled gradients", "oracle", "_leftovers.py",
          "self._undo_unscaling(tracked, left, written)", "pass"),
    Fault("a backward pass leaves the old decision standing", "oracle", "_leftovers.py",
          "node.register_prehook(self._before_backward)", "pass"),
    Fault("a shared gradient is unscaled twice", "oracle", "_leftovers.py",
          "self._undo_unscaling(other, common)", "pass"),
    Fault("fp16 leftovers are taken to be unscaled", "steps", "_leftovers.py",
          "self.held.rescale(self.held.widened(halves), Mark.found(number))",
          "self.held.rescale(self.held.widened(halves), Mark.left(number))"),
    Fault("a step is not ended for the user", "oracle", "_grad_scaler.py",
          "if self._engine.checked(tracked.number): # An exception", "if False:  # An exception"),
    Fault("a fused optimizer is not given the scale", "oracle", "_optimizer.py",
          "if verdict.folded:", "if False:"),
    Fault("a skipped step is applied", "oracle", "_optimizer.py",
          "if apply else None", "if True else None"),
    Fault("an optimizer without gradients is not refused by name", "steps", "_grad_scaler.py",
          "must_write=False):", "must_write=False) and False:"),
    Fault("a broken batch's gradients are kept", "steps", "_leftovers.py",
          "gradient.detach().zero_()", "pass"),
    Fault("an interrupt leaves grad_scale on the optimizer", "steps", "_optimizer.py",
          "self._take_back(optimizer) # An", "pass  # An"),
    Fault("uncleared gradients are not named", "steps", "_grad_scaler.py",
          "never_cleared=uncleared", "never_cleared=False"),
    Fault("a full disk stops the run", "steps", "_record.py",
          "except OSError", "except KeyError"),
    Fault("a step by hand is recorded as skipped", "steps", "_optimizer.py",
          "self._hear_of_steps(optimizer)", "pass"),
    Fault("PowerSGD keeps an overflow", "ranks", "_powersgd.py",
          "if not basis.isfinite().all():", "if False:"),
    Fault("a replaced parameter keeps no master", "steps", "masters/weights.py",
          "if not self._links.hold() or", "if"),
    Fault("a replay's gradients are not read", "steps", "masters/stand_ins.py",
          "return gradient if only_copy_written and not replayed else original.gradient",
          "return gradient"),
    Fault("an undeclared rank's loss steers the scale", "ranks", "_topology.py",
          "SILENT = Sharing(loss_is_local=True)", "SILENT = Sharing()"),
    Fault("replicas add to the norm", "ranks", "_topology.py",
          "counts_plain = first_copy and dist.get_rank() == min(span)", "counts_plain = True"),
    Fault("a copied scaler loses its group", "ranks", "_topology.py",
          "self._stored = facts", "pass"),
    Fault("ranks do not catch up after Join", "ranks", "_join.py",
          "self._scaler.load_state_dict(state[0])", "pass"),
    Fault("PyTorch's census misses an overflow on unscaling", "census", "_torch_census.py",
          "peak * multiplier <=", "peak <="),
    Fault("PyTorch's census sums tiny squares in fp32", "census", "_torch_census.py",
          "SMALLEST <= peak", "0 <= peak"),
    Fault("a fused optimizer may skip a parameter's first step", "device", "_optimizer.py",
          "if self._present & ~self._has_state and", "if False and"),
    Fault("every step waits for the GPU", "device", "_optimizer.py",
          "self._has_state |= self._present", "pass"),
]
# fmt: on
