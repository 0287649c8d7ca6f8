"""pandas: Series and DataFrames that hold traced values. What is not done as pandas would do it is refused.

pandas itself works out every label. Only the arithmetic is done here.
"""
