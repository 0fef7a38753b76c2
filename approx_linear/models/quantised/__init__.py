"""Models that torch's QAT, torchao's PT2E or Brevitas has quantised. None of those is imported."""
