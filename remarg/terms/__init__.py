"""The table of terms that the proof returns, and the passes from one table to another."""
