"""The app's defaults, and the ports that it opens."""

from roiserve.app import default_front_ends


def test_the_default_follows_the_device_and_the_cores():
    counts = [default_front_ends("cuda", cores) for cores in (2, 4, 9, 16, 96)]
    assert (default_front_ends("cpu", 96), counts) == (0, [0, 2, 4, 8, 8])
