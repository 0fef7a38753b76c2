"""Designs in a hardware description language, simulated as netlists of gates."""
