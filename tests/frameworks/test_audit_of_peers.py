from test_audit import audit


def test_deepspeed_lowers_the_scale_on_a_nan_loss_but_does_stop():
    assert set(audit("deepspeed")) == {"bad_loss_keeps_scale", "failed_is_final"}


def test_megatron_skips_without_end_at_its_floor():
    broken = audit("megatron")
    assert set(broken) == {"bad_loss_keeps_scale", "no_endless_skipping"}
    assert "the scale is 1." in broken["no_endless_skipping"]
