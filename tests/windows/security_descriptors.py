"""Reads back who may use a kernel object."""

import win32security
from win32security import ConvertSidToStringSid as text_of

OWNER_RIGHTS = "S-1-3-4"


def descriptor(handle):
    parts = win32security.OWNER_SECURITY_INFORMATION | win32security.DACL_SECURITY_INFORMATION
    return win32security.GetSecurityInfo(handle, win32security.SE_KERNEL_OBJECT, parts)


def owner(handle):
    return text_of(descriptor(handle).GetSecurityDescriptorOwner())


def entries(handle):
    """Each identifier with the rights that it is allowed."""
    acl = descriptor(handle).GetSecurityDescriptorDacl()
    assert acl, "without a DACL, everyone may do anything"
    found = [acl.GetAce(index) for index in range(acl.GetAceCount())]
    assert {kind for (kind, _), *_ in found} == {win32security.ACCESS_ALLOWED_ACE_TYPE}
    return [(text_of(sid), rights) for _, rights, sid in found]
