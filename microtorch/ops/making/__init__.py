"""Making arrays from nothing: filled, counted or drawn."""
