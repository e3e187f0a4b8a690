"""The learning algorithms, and the simulated sites that they train on."""
