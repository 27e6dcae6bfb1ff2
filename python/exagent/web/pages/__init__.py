"""The console's pages.

They all lie in one folder of the address, and link to each other by relative addresses. So they
work under any prefix and behind any proxy, without being told of either.
"""
