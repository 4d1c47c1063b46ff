"""Wrong labels: planting them, finding them, and classifying well in spite of them."""
