"""The tools of a task of eight turns, for both trainers. Every call gets a short result."""

SYSTEM = "You work at a shop's help desk. Use the tools to look things up before you answer."


def order_status(order: int) -> str:
    """Say whether an order has been packed, shipped or delivered.

    Args:
        order: The number of the order, from the customer's receipt.
    """
    return ["packed", "shipped", "delivered"][sum(str(order).encode()) % 3]


def stock_level(item: int) -> str:
    """Count how many of an item are in the warehouse.

    Args:
        item: The number of the item in the catalogue.
    """
    return f"{len(str(item)) * 7} left"


def price_of(item: int) -> str:
    """Give the current price of an item, with tax.

    Args:
        item: The number of the item in the catalogue.
    """
    return f"{len(str(item)) * 4} euros"


def customer_name(customer: int) -> str:
    """Give the name on a customer's account.

    Args:
        customer: The number of the account.
    """
    return f"Account {customer}"


TOOLS = [order_status, stock_level, price_of, customer_name]
