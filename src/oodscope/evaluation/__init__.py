"""The classic and full-spectrum protocols, and the evaluation of a guard."""
