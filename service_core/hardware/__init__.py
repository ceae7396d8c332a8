"""What this machine has, and what engines are compiled for."""
