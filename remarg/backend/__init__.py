"""What is tuned to the machine: how programs are compiled, and how their work is laid out."""
