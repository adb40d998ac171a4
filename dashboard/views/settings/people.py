"""Your own account, tokens and users."""

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.models import User
from django.db.models import F, QuerySet
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _

from dashboard.forms.people import ROLES, ProfileForm, TokenForm, UserForm
from dashboard.pages import Request, found, page, posted, require_admin, show
from heartbeat.models import Profile, Role, Token
from heartbeat.tokens import create_token, revoke_token


@page("GET", "POST")
def account(request: Request) -> HttpResponse:
    changing_password = "old_password" in request.POST
    password = PasswordChangeForm(request.user, request.POST if changing_password else None)
    password.fields["old_password"].widget.attrs.pop("autofocus")
    password.fields["new_password1"].help_text = _("At least 8 characters, and not a common one.")
    password.fields["new_password2"].help_text = ""
    initial = {"feishu_id": Profile.objects.filter(user=request.user).values_list("feishu_id", flat=True).first()}
    profile = ProfileForm(None if changing_password else posted(request), initial=initial)
    if password.is_valid():
        update_session_auth_hash(request, password.save())
    elif profile.is_valid():
        profile.save(request.user)
    else:
        return show(request, "settings/account", profile=profile, password=password, role=ROLES[request.actor.role])
    messages.success(request, _("Saved."))
    return redirect("/settings")


def _tokens(request: Request) -> QuerySet[Token]:
    tokens = Token.objects.select_related("cluster", "user")
    return tokens if request.actor.is_admin else tokens.filter(user=request.user)


@page("GET", "POST")
def tokens(request: Request) -> HttpResponse:
    form, secret = TokenForm(posted(request), request.actor), None
    if form.is_valid():
        given = form.cleaned_data
        owner = None if given.get("shared") else request.user
        # Shown in this very response: a redirect would have to carry the secret through a cookie or the database.
        secret = create_token(given["name"], given["scope"], request.now, given["cluster"] or None, owner)
        form = TokenForm(None, request.actor)
    listed = _tokens(request).order_by(F("revoked").desc(nulls_first=True), "-id")
    return show(request, "settings/tokens", form=form, tokens=listed, secret=secret, public_url=settings.PUBLIC_URL)


@page("POST")
def revoke(request: Request, token_id: int) -> HttpResponse:
    token = found(_tokens(request), token_id)
    revoke_token(token, request.now)
    messages.success(request, _("Revoked %(name)s.") % {"name": token.name})
    return redirect("/settings/tokens")


@page("GET", "POST")
def users(request: Request, user_id: int | None = None) -> HttpResponse:
    require_admin(request)
    edited = None if user_id is None else found(User.objects.all(), user_id)
    form = UserForm(posted(request), edited, request.user)
    if form.is_valid():
        update_session_auth_hash(request, form.save())
        messages.success(request, _("Saved."))
        return redirect("/settings/users")
    people = [
        (
            user,
            ROLES[user.profile.role if hasattr(user, "profile") else Role.ADMIN if user.is_superuser else Role.VIEWER],
        )
        for user in User.objects.select_related("profile").order_by("-is_active", "username")
    ]
    return show(request, "settings/users", form=form, people=people, edited=edited)
