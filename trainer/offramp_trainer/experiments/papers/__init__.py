"""The experiments of the two papers, and the verdicts on their claims."""
