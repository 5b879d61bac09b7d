"""`dotseg nuclei summarize`: from a results directory to the tables of a study."""
