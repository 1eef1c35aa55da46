"""What the tests of the pages share."""

# The browser takes this name for loopback, and yet treats it as any site on plain HTTP.
PLAIN_HOST = "registry.test"
PHONE = {"width": 360, "height": 740}


def tile(page, label):
    return page.locator(".tiles div", has=page.get_by_text(label, exact=True)).locator("dd")


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
