import math
import time
import unicodedata

from django.contrib import auth
from django.contrib.auth.forms import AuthenticationForm
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from dashboard import throttle, words
from dashboard.pages import back, show


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def login(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return back(request, "/") if request.user.is_authenticated else show(request, "login")
    # As the form reads it: otherwise each spelling of one name would get tries of its own.
    username = unicodedata.normalize("NFKC", request.POST.get("username", "").strip()[:150])
    address = throttle.address_of(request)
    if wait := throttle.begin(username, address, time.time()):
        error = _("Too many failed logins. Try again in %(wait)s.") % {"wait": words.duration(wait)}
        response = show(request, "login", error=error, username=username)
        response.status_code, response["Retry-After"] = 429, math.ceil(wait)
        return response
    form = AuthenticationForm(request, request.POST)
    if not form.is_valid():
        return show(request, "login", error=_("The username or password is wrong."), username=username)
    throttle.succeed(username, address)
    auth.login(request, form.get_user())
    return back(request, "/")
