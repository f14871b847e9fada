"""What Paceline costs the host that drives a GPU. The device and the peers are simulated."""
